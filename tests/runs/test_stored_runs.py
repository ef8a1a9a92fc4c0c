"""Folders of format 1 open whole, and resume with none of their settings given again.

The archive was written by commit 7151e15, with the tiny model inside it. `train` was stopped after two steps, and
`trained` is that run as the same commit finished it.
"""

import json
import tarfile
from pathlib import Path

import pytest
import torch
from files import lines
from traces import weights_of

import tvc
from tvc.cli.main import run
from tvc.evaluate import compare, evaluate, grade


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("format_1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def read(path):
    return json.loads(Path(path).read_text())


@pytest.mark.parametrize("job", ["eval", "diagnose"])
def test_a_run_of_a_model_keeps_its_traces_and_goes_on_with_its_settings(job):
    traces, fixed = lines(Path(job, "traces.jsonl")), read(f"{job}/settings.json")["fixed"]
    assert run([job, "synth", "--out", job]) == 0
    now = lines(Path(job, "traces.jsonl"))
    assert (now[: len(traces)], len(now)) == (traces, 2 * len(traces))
    assert {row["task"] for row in now} == {row["task"] for row in traces}
    added = ("presence_penalty", "frequency_penalty", "json_schema", "logprobs", "if_thinking", "min_image_tokens")
    unset = dict.fromkeys(added)
    assert read(f"{job}/settings.json")["fixed"] == fixed | {"dtype": "float32"} | unset
    assert run([job, "synth", "--out", job, "--seed", "0"]) == 2


def test_an_evaluation_gives_the_results_that_it_gave():
    results, scores = (
        lines(Path("eval/results.jsonl")),
        [each["score"] for each in read("eval/summary.json")["policies"]],
    )
    assert [each["score"] for each in grade("eval")["policies"]] == scores
    assert compare(["eval"])["complete"]
    evaluate(tvc.load("model"), "synth", "eval")
    for old, new in zip(results, lines(Path("eval/results.jsonl")), strict=False):
        assert all(look.items() <= now.items() for look, now in zip(old.pop("looks"), new["looks"], strict=True))
        assert old.pop("usage").items() <= new["usage"].items()
        assert old.items() <= new.items()


def test_a_policys_name_keeps_the_meaning_that_it_had(monkeypatch):
    monkeypatch.setitem(tvc.policy.spec.PRESETS, "auto", tvc.parse_policy("paper"))
    evaluate(tvc.load("model"), "synth", "eval", policies=["auto"])
    assert "when=bridge" in read("eval/settings.json")["policies"]["auto"]


def test_a_distillation_asks_only_for_what_is_new(server):
    traces, server.answer = lines(Path("distill/traces.jsonl")), lambda _: {"content": "The answer is 99."}
    assert run(["distill", "synth", "--out", "distill", "--teacher", server.url, "--samples", "0"]) == 0
    assert [(request["model"], request["top_p"]) for request in server.requests] == [("teacher", 0.9)] * 2
    assert [row["response"] for row in lines(Path("distill/traces.jsonl"))] == [row["response"] for row in traces] != []


def test_drawn_and_curated_data_are_extended():
    problems, curated = lines(Path("synth/problems.jsonl")), lines(Path("curate/traces.jsonl"))
    assert run(["synth", "--count", "6", "--out", "synth"]) == 0
    assert run(["curate", "synth", "--out", "curate", "--model", "model", "--min-tokens", "1"]) == 0
    assert (lines(Path("synth/problems.jsonl"))[:4], lines(Path("curate/traces.jsonl"))[:4]) == (problems, curated)


def test_a_training_ends_with_the_weights_that_it_would_have_had():
    assert run(["train", "curate", "--out", "train"]) == 0
    torch.testing.assert_close(weights_of(Path("train")), weights_of(Path("trained")), atol=1e-5, rtol=0)
    assert {str(tvc.load(name).auto) for name in ("trained", "train")} == {str(tvc.parse_policy("pool=2"))}
