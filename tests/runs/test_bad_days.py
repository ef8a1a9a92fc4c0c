"""Every job with a folder meets Ctrl-C, a full disk and a rival, under a path with spaces and accents."""

import errno
import json
import os
import subprocess
import sys
import time

import pytest
from filelock import FileLock
from files import lines
from oracle import noise_image
from tiny_models import SMOLVLM

from tvc.cli.main import run
from tvc.core.storage import Journal
from tvc.models.checkpoint import find_checkpoint

ANSWERING = "--max-new-tokens 12"
# job: (its flags, the file that holds its result)
JOBS = {
    "eval": (ANSWERING, "results.jsonl"),
    "diagnose": (f"{ANSWERING} --cuts 2", "summary.json"),
    "distill": (f"{ANSWERING} --samples 1", "dropped.jsonl"),
    "curate": ("--min-tokens 1", "traces.jsonl"),
    "train": ("--max-steps 3 --batch-size 2 --save-minutes 0", "model.safetensors"),
    "synth": ("--count 9", "traces.jsonl"),
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bad days") / "Mes données 数据"
    folder.mkdir()
    noise_image(0, (56, 56)).save(folder / "图 é.png")
    rows = [f"图中有{count}个苹果吗？;图 é.png;{count};先看图。再数一数。答案是{count}。" for count in range(3)]
    (folder / "问题.csv").write_text("\r\n".join(["Question;Image;Answer;Response", *rows]), "utf-8-sig")
    return folder


@pytest.fixture(params=JOBS)
def job(request, home, folders):
    """Runs the job into a folder of that name, and gives (its exit status, its result)."""
    flags, result = JOBS[request.param]
    inputs = [] if request.param == "synth" else [str(home / "问题.csv"), "--model", str(folders["qwen2_vl"])]

    def start(name):
        out = start.home / name
        status = run([request.param, *inputs, *flags.split(), "--out", str(out)])
        content = (out / result).read_bytes() if status == 0 else None
        return status, json.loads(content) | {"seconds": 0} if content and result == "summary.json" else content

    start.home = home / request.param
    return start


def fail_second_write(patch, failure):
    writes = []

    def failing(write):
        def counted(*arguments):
            writes.append(write)
            if len(writes) >= 2 and (write is not os_fsync or len(writes) >= 3):
                raise failure
            return write(*arguments)

        return counted

    os_fsync = os.fsync
    patch.setattr(os, "fsync", failing(os_fsync))
    patch.setattr(Journal, "append", failing(Journal.append))


def test_a_stopped_job_says_why_in_one_line_and_then_ends_as_an_unbroken_one(job, monkeypatch, capsys):
    status, expected = job("unbroken")
    assert status == 0 and expected
    full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    for failure, cause in ((KeyboardInterrupt(), "Interrupted"), (full, "No space left")):
        with monkeypatch.context() as patch:
            fail_second_write(patch, failure)
            assert job(cause)[0] == 1
        assert cause in capsys.readouterr().err.splitlines()[-1]
        assert job(cause) == (0, expected)


def test_a_second_run_in_the_same_folder_is_refused(job, capsys):
    (folder := job.home / "held").mkdir(parents=True)
    with FileLock(folder / ".lock"):
        assert job("held")[0] == 2
    assert "Another run is using" in capsys.readouterr().err
    assert [path.name for path in folder.iterdir() if path.name != ".lock"] == []


def test_a_killed_drawing_leaves_no_broken_file(tmp_path):
    arguments = ["synth", "--count", "300", "--out", str(tmp_path)]
    with subprocess.Popen([sys.executable, "-m", "tvc", *arguments]) as process:
        while len(list(tmp_path.glob("images/*.png"))) < 3:
            time.sleep(0.002)
        process.kill()
    assert run(arguments) == 0
    assert len(lines(tmp_path / "problems.jsonl")) == 300
    assert not list(tmp_path.rglob("*.partial"))


def test_without_the_hub_a_fetched_model_opens_by_name_or_commit_and_another_is_named(smolvlm, monkeypatch, capsys):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    identity = smolvlm.identity["model"]
    assert find_checkpoint(SMOLVLM).identity() == find_checkpoint(identity).identity() == identity
    assert run(["ask", "Why?", "--model", "nobody/nothing"]) == 2
    assert "Cannot fetch model 'nobody/nothing'" in capsys.readouterr().err
