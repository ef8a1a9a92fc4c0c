"""Triggers that watch the model, selection in place of pooling, and users' own."""

import json
from statistics import fmean

import pytest
import torch
from files import write_problems
from oracle import noise_image

import tvc
from tvc import InputError, Options, Policy, Problem, Trace
from tvc.cli.main import run as run_cli
from tvc.core.reply import ReplyState
from tvc.core.trace import Segment
from tvc.engine.protocol import Request
from tvc.evaluate.run import evaluate
from tvc.policy.look_scheduler import LookScheduler
from tvc.policy.selection import Cells, Diverse

IMAGE = noise_image(0)


@pytest.mark.families("idefics3", "qwen3_vl", "qwen3_5", "gemma3")
def test_the_signals_equal_eager_transformers(model, eager):
    engine = model.engine
    request = Request(model.renderer(Problem("Why?", IMAGE), Options()).prompt, 64)
    with engine.generate(request, frozenset({"margin", "attention"})) as continuation:
        while not continuation.ended:
            engine.step()
    ids, features = eager.rebuild("Why?", [IMAGE], [Segment("", tuple(continuation.ids))])
    output, rows = eager.forward(ids, features, output_attentions=True), slice(-65, -1)

    best = output.logits[0, rows].softmax(-1).topk(2).values
    torch.testing.assert_close(torch.tensor(continuation.margins), best[:, 0] - best[:, 1], atol=2e-4, rtol=0)
    is_cell = torch.tensor(ids) == model.family.image_token_id
    shares = torch.stack(
        [output.attentions[layer][0, :, rows][..., is_cell].sum(-1) for layer in engine._shares.layers]
    )
    expected = shares.mean((0, 1))[3::4].view(2, 8).mean(1)
    torch.testing.assert_close(torch.tensor(continuation.image_shares), expected, atol=1e-4, rtol=0)


def looks_taken(policy, pieces, margins=(), shares=()):
    """The tokens before which a look falls. Like the engine's, the signals start again after each."""
    look_scheduler, found, start = LookScheduler(tvc.parse_policy(policy), ReplyState()), [], 0
    for index, piece in enumerate(pieces):
        if look_scheduler.before(piece):
            look_scheduler.looked()
            found.append(start := index)
        look_scheduler.after(piece, margins[start:], shares)
    return found


SENTENCE = [" It", " is", " so", " tall", " to", " me", " now", "."]


def test_margin_fires_at_the_end_of_an_unsure_sentence_and_then_cools_down():
    sure, one_doubt, unsure = [0.9] * 8, [0.0] + [0.9] * 7, [0.1] * 8
    assert looks_taken("when=margin:0.2", SENTENCE * 14, sure + one_doubt + unsure * 12) == [24, 88]
    assert looks_taken("when=margin:0.05", SENTENCE * 14, unsure * 14) == []


def test_margin_judges_a_sentence_once_and_never_the_final_answer():
    assert (
        looks_taken("when=margin:0.2", [*SENTENCE, "\n", "\n", *SENTENCE * 2], [0.9] * 8 + [0] * 2 + [0.9] * 16) == []
    )
    assert looks_taken("when=margin:0.2", [" The", " answer", " is", " 5", ".", *SENTENCE], [0.1] * 13) == []


def test_attention_fires_when_the_share_has_faded_from_its_early_level():
    assert looks_taken("when=attention:0.5,max_looks=1", SENTENCE * 20, shares=[0.4, 0.3, 0.19, 0.1]) == [96]
    assert looks_taken("when=attention:0.5", SENTENCE * 20, shares=[0.4, 0.3, 0.21, 0.3, 0.3]) == []


def test_a_trigger_that_does_not_fire_changes_no_token_and_shares_the_plain_run(folders, tmp_path):
    problems, tokens = write_problems(tmp_path, "12"), []
    for name, policies in (("alone", ["none"]), ("beside", ["none", "when=margin:1e-9", "when=attention:1e-9"])):
        model = tvc.load(folders["qwen2_vl"], device="cpu")
        summary = evaluate(model, problems, tmp_path / name, policies=policies, max_new_tokens=70)
        assert not any(policy["looked"] for policy in summary["policies"])
        tokens.append(model.engine.work.sampled)
    assert tokens[0] == tokens[1]


@pytest.mark.parametrize("place", ["append", "move"])
def test_attended_keeps_the_cells_that_the_last_tokens_attended_to(model, eager, place):
    trace = model.ask(IMAGE, "Why?", policy=f"when=every:9,place={place},select=attended:0.25", max_new_tokens=90)
    for look in trace.looks[:2]:
        before = trace.parts[: trace.parts.index(look)]
        as_appended = [tvc.Look(**vars(part) | {"place": "append"}) if part in trace.looks else part for part in before]
        ids, features = eager.rebuild("Why?", [IMAGE], as_appended)
        attention = torch.stack(eager.forward(ids, features, output_attentions=True).attentions)
        on_cells = attention[:, 0, :, -min(32, len(before[-1].ids)) :].sum((0, 1, 2))
        on_cells = on_cells[torch.tensor(ids) == model.family.image_token_id][: features[0][0][..., 0].numel()]
        assert list(look.cells[0]) == sorted(on_cells.topk(look.image_tokens).indices.tolist())
    assert len(trace.looks) >= 2
    assert Trace.from_record(json.loads(json.dumps(trace.to_record()))) == trace


def test_diverse_takes_one_cell_of_each_kind():
    torch.manual_seed(0)
    kinds = torch.tensor([0] * 9 + [1, 1, 2, 3, 3, 3, 0])
    features = torch.eye(8)[kinds] * torch.rand(16, 1).add(0.1) + 1e-3 * torch.randn(16, 8)
    assert sorted(kinds[Diverse(0.25).choose(Cells(features, (1, 4, 4), None, ""))].tolist()) == [0, 1, 2, 3]
    assert len(set(Diverse(1).choose(Cells(torch.zeros(16, 8), (1, 4, 4), None, "")))) == 16


OWN = """
class Counting:
    waits_for_sentence = False
    def __init__(self):
        self.seen = []
    def fires(self, progress):
        self.seen.append(progress.piece)
        return len(self.seen) == 7

class Corners:
    def choose(self, cells):
        return [len(cells.features) - 1, 0]
"""


def test_own_classes_are_named_on_the_command_line(folders, tmp_path, monkeypatch, capsys):
    (tmp_path / "my_looks.py").write_text(OWN)
    IMAGE.save(tmp_path / "image.png")
    monkeypatch.chdir(tmp_path)
    policy = "when=my_looks:Counting,select=my_looks:Corners"
    arguments = ["--model", str(folders["qwen2_vl"]), "--policy", policy, "--max-new-tokens", "20", "--json"]
    assert run_cli(["ask", "image.png", "Why?", *arguments, "--samples", "2", "--temperature", "1"]) == 0
    for sample in json.loads(capsys.readouterr().out)["samples"]:  # each response has a trigger of its own
        (look,) = sample["looks"]
        assert (look["token_index"], look["trigger"], look["cells"]) == (7, "my_looks:Counting", [[0, 34]])


def test_a_checkpoint_cannot_name_a_class_to_import(folders, tmp_path):
    for file in folders["qwen2_vl"].iterdir():
        (tmp_path / file.name).symlink_to(file)
    stored = {"format_version": 1, "policy": "when=my_looks:Counting", "max_image_tokens": None, "thinking": "auto"}
    (tmp_path / "tvc.json").write_text(json.dumps(stored))
    with pytest.raises(InputError, match="cannot be imported from here"):
        tvc.load(tmp_path)


class Unsure:
    signals, judges_sentences = ("margin",), True

    def __init__(self, below):
        self.below = below

    def fires(self, progress):
        return fmean(progress.margins) < self.below


class Choosing:
    def __init__(self, cells):
        self.cells = cells

    def choose(self, _):
        return self.cells


def test_own_objects_with_other_settings_or_code_are_other_policies(qwen, tmp_path, monkeypatch):
    policies = [Policy(when=Unsure(below)) for below in (0.1, 0.9)]
    summary = evaluate(qwen, write_problems(tmp_path, "1"), tmp_path / "out", policies=policies, max_new_tokens=9)
    assert len({policy["policy"] for policy in summary["policies"]}) == 2
    assert Policy(when=Unsure(0.1)).identity == policies[0].identity
    identities = {policies[0].identity}

    def enclosing(n):
        return lambda *_: n

    for fires in (lambda *_, n=1: n, lambda *_, n=2: n, enclosing(1), enclosing(2)):
        monkeypatch.setattr(Unsure, "fires", fires)
        identities.add(Policy(when=Unsure(0.1)).identity)
    identities |= {Policy(when=Unsure(torch.eye(4096)[middle].clone())).identity for middle in (2000, 2001)}
    assert len(identities) == 7


def test_a_look_whose_attention_would_not_fit_the_context_is_skipped(folders):
    model = tvc.load(folders["qwen2_vl"], device="cpu", cache_tokens=208)
    trace = model.ask(IMAGE, "Why?", policy="when=every:30,select=attended:0.1,place=move")
    assert (len(trace.looks), trace.finish_reason) == (1, "length")


@pytest.mark.parametrize("cells", [[], [-1], [35], [1, 1], [0.5]])
def test_a_compressors_bad_choice_is_named(qwen, cells):
    policy = Policy(when=tvc.parse_policy("when=every:1").when, select=Choosing(cells))
    with pytest.raises(InputError, match=r"Choosing chose .* from 0 to 34"):
        qwen.ask(IMAGE, "Why?", policy=policy, max_new_tokens=50)


def test_a_class_in_place_of_an_object_is_named():
    with pytest.raises(InputError, match="give an instance"):
        Policy(when=Unsure)
