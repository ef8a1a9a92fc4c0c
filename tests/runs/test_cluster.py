"""A real Ray cluster on this machine."""

import os
import threading
import time

import psutil
import pytest
from files import lines, write_problems
from oracle import noise_image

import tvc
from tvc.diagnose.run import diagnose
from tvc.distill.options import TeacherOptions
from tvc.distill.run import distill
from tvc.evaluate.run import evaluate
from tvc.options import ClusterOptions
from tvc.policy.triggers import Every
from tvc.runs.cluster import open_cluster

LOCAL = ClusterOptions(ray="local", workers=2)


@pytest.fixture(scope="module")
def small(folders):
    """While this lasts, Ray stays up."""
    model = tvc.load(folders["qwen2_vl"], device="cpu", max_batch=2)
    with open_cluster(model, LOCAL):
        yield model


def ours():
    return psutil.Process().children(recursive=True)


def stored(folder, name="traces.jsonl"):
    return sorted((row | {"seconds": 0} for row in lines(folder / name)), key=lambda row: (row["id"], row["task"]))


def test_two_workers_of_which_one_is_killed_give_the_results_of_one_process(small, tmp_path):
    problems, out, killed = write_problems(tmp_path, "1" * 24), tmp_path / "ray", []
    settings = {"policies": ["none", "paper"], "max_new_tokens": 150, "temperature": 1}

    def kill_one_midway():
        while not (out / "traces.jsonl").exists() or len((out / "traces.jsonl").read_bytes().splitlines()) < 8:
            time.sleep(0.005)
        workers = [each for each in ours() if each.status() != "zombie" and "_Solver" in " ".join(each.cmdline())]
        workers[0].kill()
        killed.append((len(workers), len((out / "traces.jsonl").read_bytes().splitlines())))

    threading.Thread(target=kill_one_midway, daemon=True).start()
    spread = evaluate(small, problems, out, cluster=LOCAL, **settings)
    assert killed[0][0] == 2
    assert killed[0][1] < 40
    assert spread["policies"] == evaluate(small, problems, tmp_path / "one", **settings)["policies"]
    assert stored(out) == stored(tmp_path / "one")
    assert evaluate(small, problems, out, **settings) == spread  # the folder goes on without Ray


@pytest.mark.parametrize(
    ("job", "file"),
    [
        (lambda model, *given, **more: diagnose(model, *given, **more), "traces.jsonl"),
        (
            lambda model, *given, **more: distill(*given, model=model, teacher=TeacherOptions(samples=2), **more),
            "replies.jsonl",
        ),
    ],
)
def test_diagnose_and_distill_run_on_ray_and_a_bad_problem_fails_alone(small, tmp_path, job, file):
    problems = write_problems(tmp_path, "12")
    problems.write_text(
        problems.read_text() + f'{{"id": 9, "question": "{"7 " * 3000}", "image": "0.png", "answer": 1}}\n'
    )
    for name, cluster in (("ray", ClusterOptions(ray="local", workers=1)), ("one", None)):
        summary = job(small, problems, tmp_path / name, cluster=cluster, max_new_tokens=12)
        assert [failure["id"] for failure in summary["failed"]] == ["9"]
    assert stored(tmp_path / "ray", file) == stored(tmp_path / "one", file) != []


def test_a_problem_that_kills_every_worker_fails_alone(small, tmp_path):
    class Fatal:
        def choose(self, cells):
            return os._exit(1) if cells.shape == (1, 3, 3) else [0]

    problems = write_problems(tmp_path, "12")
    noise_image(0, (84, 84)).save(tmp_path / "0.png")
    settings = {"policies": [tvc.Policy(when=Every(1), select=Fatal())], "max_new_tokens": 50}
    summary = evaluate(small, problems, tmp_path / "out", cluster=LOCAL, **settings)
    assert ([failure["id"] for failure in summary["failed"]], summary["policies"][0]["n"]) == (["0"], 1)


def test_too_many_workers_are_refused(small, tmp_path):
    with pytest.raises(tvc.InputError, match="lower --workers"):
        evaluate(
            small, write_problems(tmp_path, "1"), tmp_path / "out", cluster=ClusterOptions(ray="local", workers=999)
        )
