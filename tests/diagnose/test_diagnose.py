import json

import numpy as np
import pytest
import torch
from agreement import assert_reliance_matches
from files import lines, write_problems
from oracle import noise_image
from torch.utils._python_dispatch import TorchDispatchMode

import tvc
from tvc import InputError, Options, Problem, Trace
from tvc.cli.main import run as run_cli
from tvc.core.trace import Segment
from tvc.diagnose.curves import by_tenth
from tvc.diagnose.fit import fit_decay
from tvc.diagnose.heat import spread
from tvc.diagnose.options import DiagnoseOptions
from tvc.diagnose.reliance import measure
from tvc.diagnose.removal import finish_without_images
from tvc.diagnose.run import diagnose
from tvc.engine import local
from tvc.engine.coroutines import gather, run
from tvc.models.family import Grid

IMAGES = [noise_image(0), noise_image(1, (90, 260))]


@pytest.mark.parametrize("policy", ["none", "paper", "paper,place=append,pool=2", "paper,place=turn"])
@pytest.mark.families("idefics3", "qwen3_vl", "qwen3_5", "gemma3")
def test_attention_and_dependence_equal_eager_transformers(model, eager, policy, monkeypatch):
    monkeypatch.setattr("tvc.engine.observer._WEIGHTS_AT_ONCE", 20_000)  # several slices a chunk
    trace = model.ask(IMAGES, "Why?", policy=policy, max_new_tokens=90)
    renderer = model.renderer(Problem("Why?", IMAGES), Options())
    assert bool(trace.looks) == (policy != "none")
    assert_reliance_matches(
        eager, IMAGES, trace, run(measure(model.engine, renderer, trace, [80]), model.engine.step), 80
    )


def test_a_probe_that_is_chunked_and_preempted_sees_the_same(folder, eager):
    model = tvc.load(folder, device="cpu", cache_tokens=480, max_batch=4)
    trace = model.ask(IMAGES[:1], "Why?", policy="none", max_new_tokens=120)
    scheduler = model.engine.scheduler
    scheduler._max_step_tokens = 24
    renderer, steps = model.renderer(Problem("Why?", IMAGES[:1]), Options()), iter(range(10**6))

    def step():
        if next(steps) == 4:
            scheduler.restart()
        model.engine.step()

    (reliance,) = run(gather([measure(model.engine, renderer, trace, [10])]), step)
    assert_reliance_matches(eager, IMAGES[:1], trace, reliance, 10)


@pytest.mark.parametrize("policy", ["none", "when=every:3,max_looks=1"])
def test_every_cut_equals_transformers_on_the_same_text(model, oracle, policy):
    trace = model.ask(IMAGES, "Why?", policy=policy, max_new_tokens=67)
    renderer = model.renderer(Problem("Why?", IMAGES), Options(max_new_tokens=67))
    for k, ending in enumerate(run(finish_without_images(model.engine, renderer, trace, 8), model.engine.step)):
        kept = k * 67 // 8
        assert ending.token_ids[:kept] == trace.token_ids[:kept]
        assert len(ending.looks) == sum(look.token_index < kept for look in trace.looks)
        ids, features = oracle.rebuild("Why?", IMAGES, ending.parts, without_images=True)
        placeholders = list(model.family.placeholder_ids)
        prefix = torch.tensor([ids[: len(ids) - (67 - kept)]])
        stock = oracle.model.generate(prefix, max_new_tokens=67 - kept, do_sample=False, suppress_tokens=placeholders)
        assert (stock[0].tolist(), features) == (ids, [])


@pytest.mark.parametrize("options", [{}, {"prompt": "describe"}, {"temperature": 1}])
def test_the_first_cut_equals_asking_without_the_image(model, tmp_path, options):
    problems = write_problems(tmp_path, [1])
    diagnose(model, problems, tmp_path / "run", max_new_tokens=40, **options)
    (record,) = lines(tmp_path / "run/traces.jsonl")
    parts, question = Trace.from_record(record["cuts"][0]).parts, "Is <b>0</b>?"
    if "prompt" in options:  # with no image, `ask` would put the question plainly
        assert parts[1].text == f"\nQuestion: {question}\nAnswer:"
        parts, question, options = parts[:1], "Describe the image in detail.", {"max_new_tokens": 30}
    assert parts == model.ask(None, question, policy="none", **{"max_new_tokens": 40} | options).parts


def test_the_cuts_share_one_prefill(folder):
    model = tvc.load(folder, device="cpu")
    trace = model.ask(IMAGES, "Why? " * 100, policy="none", max_new_tokens=160)
    renderer = model.renderer(Problem("Why? " * 100, IMAGES), Options(max_new_tokens=160))
    work = model.engine.work
    before = work.tokens - work.sampled
    run(finish_without_images(model.engine, renderer, trace, 8), model.engine.step)
    assert work.tokens - work.sampled - before <= renderer.without_images.prompt_tokens + 160 + 8 * 16


@pytest.fixture
def forgetful(qwen, monkeypatch):
    """Answers 1 if it saw the image for 2 tokens more than the question's number, and otherwise 0."""
    chat = qwen.family.chat
    thought = chat.encode("<b>" + "q" * 13)

    def speak(generation):
        text = chat.decode(generation.ids)
        written = len(chat.encode(text.rpartition("assistant\n")[2]))
        seen = 99 if generation.views else written - len(generation.continuation.ids)
        needed = int(text.partition("<b>")[2].partition("<")[0])
        reply = [
            *thought,
            *chat.encode(f"\\boxed{{{int(seen > 8 * np.log(41 / (needed + 1)))}}}"),
            min(qwen.family.stop_ids),
        ]
        return reply[written]

    monkeypatch.setattr(local, "sample", lambda _, generations, __: torch.tensor(list(map(speak, generations))))
    return qwen


def test_a_known_forgetting_curve_is_recovered_and_reported(forgetful, tmp_path, open_page):
    summary = diagnose(forgetful, write_problems(tmp_path, [1] * 40), tmp_path / "run")
    scores = [point["score"] for point in summary["removal"]]
    assert (summary["baseline"], scores[0], scores) == (100, 0, sorted(scores))
    assert summary["fit"]["rate"] == pytest.approx(summary["mean_tokens"] / 64, abs=0.05)
    assert len(summary["attention"]) == len(summary["dependence"]) == 10
    assert json.loads((tmp_path / "run/summary.json").read_text()) == summary
    assert {"removal.png", "attention.png", "dependence.png", "layers.png"} < {
        file.name for file in (tmp_path / "run/plots").iterdir()
    }
    page = open_page(tmp_path / "run/report.html")
    assert "The score is 100.0 with the image, 0.0 without it" in page.locator(".finding").inner_text()
    assert "helps at all" not in page.locator(".finding").inner_text()  # however few the pictures
    assert "<b>qqq" in page.locator(".chain").first.inner_text()
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * (4 + 3 * 4)


def test_a_diagnosis_resumes_and_refuses_other_cuts(qwen, tmp_path):
    problems = write_problems(tmp_path, [1, 2])
    first = diagnose(qwen, problems, tmp_path / "run", policies=["paper"], max_new_tokens=80)
    assert [each["policy"] for each in first["policies"]] == ["paper", "none"]
    assert "Across a look, attention on the image" in first["findings"][-1]
    steps = qwen.engine.work.steps
    assert diagnose(qwen, problems, tmp_path / "run", policies=["paper"], max_new_tokens=80) | {
        "seconds": 0
    } == first | {"seconds": 0}
    assert qwen.engine.work.steps == steps
    with pytest.raises(InputError, match="cuts 8, not 4"):
        diagnose(qwen, problems, tmp_path / "run", plan=DiagnoseOptions(cuts=4), max_new_tokens=80)


def test_one_image_without_a_gold_answer_gets_all_but_the_accuracy(folders, tmp_path, capsys):
    IMAGES[0].save(tmp_path / "a.png")
    options = ["--model", str(folders["idefics3"]), "--max-new-tokens", "30", "--moments", "0", "100", "--json"]
    assert run_cli(["diagnose", str(tmp_path / "a.png"), "Why?", "--out", str(tmp_path / "run"), *options]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["baseline"], summary["removal"], len(summary["attention"])) == (None, [], 10)
    assert (tmp_path / "run/plots/example1-image1-at100.png").exists()


def test_chains_too_short_to_cut_are_named_and_not_averaged(folders, tmp_path, capsys):
    options = ["--out", str(tmp_path / "run"), "--model", str(folders["idefics3"]), "--max-new-tokens", "7", "--json"]
    assert run_cli(["diagnose", str(write_problems(tmp_path, [1, 2])), *options]) == 1
    captured = capsys.readouterr()
    summary = json.loads(captured.out)
    assert (summary["too_short_ids"], summary["n"], summary["baseline"]) == (["0", "1"], 0, None)
    assert "--prompt describe" in captured.err


@pytest.mark.parametrize(
    ("chances", "clear", "reason"),
    [
        ([0.3] * 8, True, "poorly"),
        (np.linspace(0.1, 0.8, 8), True, "no decay"),
        ([0.5, 0.2, 0.1, 0.05], False, "no clear loss"),
    ],
)
def test_a_fit_that_the_data_do_not_support_is_withheld(chances, clear, reason):
    losses = np.random.default_rng(0).random((200, len(chances))) < chances
    assert reason in fit_decay(losses * 1.0, list(map(str, range(200))), clear)["withheld"]


def test_heat_lands_where_its_tile_lies():
    grid, cells = Grid(4, 4, tile_rows=2, tile_columns=4), torch.zeros(1, 9 * 16)
    cells[0, 6 * 16 + 3] = 1  # second row, third column of tiles; its top right cell
    (heat,) = spread(cells, grid)
    assert heat[16:20, 22:24].sum() == pytest.approx(heat.sum()) == pytest.approx(1)


def test_tenths_weigh_every_token_alike():
    values = np.arange(13.0)
    assert by_tenth(values).mean() == pytest.approx(values.mean())
    assert by_tenth(values)[0] == pytest.approx(0.3 / 1.3)


def test_no_tensor_grows_with_the_square_of_the_chain(qwen):
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if torch.is_tensor(result) and not function.is_view:
                self.elements = max(self.elements, result.numel())
            return result

    def largest(tokens):
        renderer = qwen.renderer(tvc.Problem(f"Why {tokens}?", noise_image(0)), tvc.Options())
        trace = tvc.Trace((Segment("", tuple(40 + at % 50 for at in range(tokens))),))
        with Largest() as seen:
            run(measure(qwen.engine, renderer, trace, [50]), qwen.engine.step)
        return seen.elements

    assert largest(1800) < 3.5 * largest(600)


def test_a_cued_answer_is_measured_apart_from_the_chain(qwen, tmp_path):
    summary = diagnose(qwen, write_problems(tmp_path, [1]), tmp_path / "run", prompt="describe", max_new_tokens=40)
    (record,) = lines(tmp_path / "run/traces.jsonl")
    assert summary["dependence"][-1] == pytest.approx(np.mean(record["dependence"][27:30]))
    assert summary["dependence_in_answer"] == pytest.approx(np.mean(record["dependence"][30:]))


def test_a_picture_that_was_shrunk_is_named_with_the_command_to_try_next(folders, tmp_path, capsys):
    noise_image(0, (900, 900)).save(tmp_path / "a.png")
    (tmp_path / "q.csv").write_text("question,image\nWhy?,a.png\n")
    flags = ["--model", str(folders["qwen2_vl"]), "--max-new-tokens", "12", "--max-image-tokens", "36"]
    assert run_cli(["diagnose", str(tmp_path / "q.csv"), "--out", str(tmp_path / "run"), *flags]) == 0
    *_, cause, command = capsys.readouterr().out.splitlines()
    assert "may never have resolved" in cause
    assert command.split() == ["tvc", "eval", str(tmp_path / "q.csv"), *flags, "--policy", "none", "--policy", "zoom"]
