"""Closer looks: where their crops fall, and what the model then computes."""

from pathlib import Path

import numpy as np
import pytest
import torch
from agreement import QUESTION, assert_logits_match
from files import jsonl, lines
from hypothesis import given
from hypothesis import strategies as st
from oracle import noise_image

import tvc
from tvc.core.checks import is_box
from tvc.diagnose import diagnose
from tvc.engine.coroutines import run
from tvc.evaluate import evaluate, grade
from tvc.inference.reading import by_reading_heads, find_reading
from tvc.policy.crops import Anywhere, Boxes, Zoom
from tvc.policy.selection import Scene

IMAGES = [noise_image(0, (150, 260)), noise_image(1, (260, 200))]
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("policy", ["zoom", "zoom,when=every:4,place=append", "zoom,when=every:4,place=move"])
@pytest.mark.families
def test_logits_after_a_closer_look_equal_transformers(model, oracle, logits_seen, monkeypatch, policy):
    monkeypatch.setattr("tvc.policy.look_scheduler.MAX_WAIT_TOKENS", 0)
    monkeypatch.setattr(model.family, "tile_tokens", None)  # the oracle knows no budgets
    trace = model.ask(IMAGES, QUESTION, policy=f"{policy},select=zoom:2", max_new_tokens=20)
    assert [view.box != (0, 0, 1, 1) for view in trace.looks[0].views] == [True, True]
    assert_logits_match(oracle, logits_seen, IMAGES, trace)


def test_the_heads_that_read_are_found_in_eager_attention(model, eager):
    trace = model.ask(IMAGES[0], "Why?", policy="none", max_new_tokens=6)
    renderer = model.renderer(tvc.Problem("Why?", IMAGES[0]), tvc.Options())
    (heat,) = run(find_reading(model.engine, renderer, trace), model.engine.step)
    ids, features = eager.rebuild("Why?", IMAGES[:1], trace.parts)
    weights = torch.cat(eager.forward(ids, features, output_attentions=True).attentions).flatten(0, 1)
    weights = weights[..., torch.tensor(ids) == eager.model.config.image_token_id]
    expected = by_reading_heads(weights[:, -6:].mean(1), weights[:, -6 - len(renderer.prompt[-1]) : -6].mean(1))
    assert heat.sum() == pytest.approx(float(expected.sum()), abs=1e-4)


def test_a_cell_that_every_token_attends_to_is_not_where_the_model_reads():
    usual = torch.tensor([[0.9, 0.0, 0.0]] * 40)
    assert by_reading_heads(usual + torch.tensor([[0, 0, 0.1]] * 20 + [[0, 0.01, 0]] * 20), usual).argmax() == 2


@given(st.lists(st.tuples(st.integers(1, 9000), st.integers(1, 9000)), min_size=1, max_size=4), st.data())
def test_the_first_crop_holds_the_place_that_is_read(sizes, data):
    image, row, column = (data.draw(st.integers(0, most - 1)) for most in (len(sizes), 32, 32))
    heat = np.zeros((len(sizes), 32, 32))
    heat[image, row, column] = 1
    spot = tvc.LookView(image, (column / 32, row / 32, (column + 1) / 32, (row + 1) / 32))
    scene = Scene(sizes, "", heat=list(heat), boxes=[spot])
    for (view,) in (Zoom().views(scene), Boxes().views(scene)):
        left, top, right, bottom = view.box
        assert (view.image, left <= spot.box[0] < right, top <= spot.box[1] < bottom) == (image, True, True)
    assert all(is_box(view.box) for view in Anywhere().views(scene))


def test_budgets_and_controls_are_arms_of_one_run_with_their_cost(folders, tmp_path):
    IMAGES[0].save(tmp_path / "a.png")
    row = {"question": "Why?", "image": "a.png", "answer": "1", "boxes": [[0.1, 0.9, 0.3, 0.95]]}
    (tmp_path / "rows.jsonl").write_text(jsonl([row]))
    policies = [
        "none,budget=36",
        "none",
        "zoom",
        "zoom,select=boxes",
        "zoom,select=fixed:0/0/1/.2",
        "zoom,select=random:2",
    ]
    summary = evaluate(
        model := tvc.load(folders["idefics3"]),
        tmp_path / "rows.jsonl",
        tmp_path / "out",
        policies=policies,
        max_new_tokens=5,
    )
    whole = model.family.native_grid(IMAGES[0].size, None).cells
    assert [each["image_tokens"] for each in summary["policies"]] == [36, whole, 144, 72, 72, 108]
    results = lines(tmp_path / "out/results.jsonl")
    assert (
        results[0]["response"]
        == model.ask(IMAGES[0], "Why?", policy="none", max_image_tokens=36, max_new_tokens=5).text
    )
    assert [row["looks"][0]["views"][0]["box"] for row in results[3:5]] == [[0, 26 / 32, 25 / 32, 1], [0, 0, 1, 0.2]]
    assert grade(tmp_path / "out")["policies"] == summary["policies"]
    assert (
        diagnose(model, tmp_path / "rows.jsonl", tmp_path / "why", policies=["zoom"], max_new_tokens=9)["looked"] == 1
    )


def test_auto_zooms_into_a_picture_far_over_its_budget(model):
    def looks(images, **options):
        return len(model.ask(images, "Why?", max_new_tokens=2, **options).looks)

    large = noise_image(2, (900, 1600))
    assert looks(large, max_image_tokens=36) == 1
    assert (looks(IMAGES), looks(large), looks(IMAGES[0], max_image_tokens=36)) == (0, 0, 0)
    assert looks(large, max_image_tokens=36, policy="large=same") == 0


def test_a_look_in_the_prompt_drops_the_draft_on_a_chat_api_too(server):
    replies = iter(["Four.", "Five."])
    server.answer = lambda _: {"content": next(replies)}
    model = tvc.load("hosted", base_url=server.url)
    assert model.ask(IMAGES[0], "Why?", policy="zoom,when=answer,select=fixed:0/0/1/.5").answer == "Five"
    (question,) = server.requests[1]["messages"]
    assert [part["type"] for part in question["content"]] == ["image_url", "image_url", "text"]
    for policy in ("zoom", "contrast"):
        with pytest.raises(tvc.InputError, match="locally"):
            model.ask(IMAGES[0], "Why?", policy=policy)


@pytest.mark.families("idefics3")
def test_auto_zooms_into_pages_only_if_they_would_not_fit_whole(model):
    page = noise_image(2, (200, 280))
    many = model.family.context_length // model.family.native_grid(page.size, None).cells + 1
    assert [len(model.ask([page] * count, "Why?", max_new_tokens=2).looks) for count in (2, many)] == [0, 1]
