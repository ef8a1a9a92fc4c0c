"""A selector of a user's own, which shows half of one of three images, in every command."""

import numpy as np
import pytest
from agreement import QUESTION, assert_logits_match
from files import jsonl, lines
from oracle import noise_image

import tvc
from tvc.diagnose import DiagnoseOptions, diagnose
from tvc.diagnose.heat import HEAT_SIDE
from tvc.evaluate import evaluate
from tvc.train import train

IMAGES = [noise_image(seed, (120, 60)) for seed in range(3)]
SELECT = "select=half_view:RightHalf"
POLICY = f"when=every:5,max_looks=1,{SELECT}"


@pytest.fixture(autouse=True)
def looks_fall_at_once(monkeypatch):
    monkeypatch.setattr("tvc.policy.look_scheduler.MAX_WAIT_TOKENS", 0)


@pytest.fixture
def problems(tmp_path):
    for index, image in enumerate(IMAGES):
        image.save(tmp_path / f"{index}.png")
    row = {"question": QUESTION, "images": ["0.png", "1.png", "2.png"], "answer": "5", "format_version": 1}
    (tmp_path / "rows.jsonl").write_text(jsonl([row | {"response": "It is. So 5.", "looks": [{"text_offset": 6}]}]))
    return tmp_path / "rows.jsonl"


@pytest.mark.parametrize("place", ["move", "append", "turn"])
@pytest.mark.families
def test_the_oracle_agrees(model, oracle, logits_seen, place):
    trace = model.ask(IMAGES, QUESTION, policy=f"{POLICY},place={place}", max_new_tokens=20)
    (view,) = trace.looks[0].views
    assert (view.image, view.box, view.tokens) == (1, (0.5, 0, 1, 1), trace.looks[0].image_tokens)
    assert_logits_match(oracle, logits_seen, IMAGES, trace)


def test_eval_stores_the_views(qwen, problems, tmp_path):
    evaluate(qwen, problems, tmp_path / "out", policies=[POLICY], max_new_tokens=20)
    (view,) = lines(tmp_path / "out/results.jsonl")[0]["looks"][0]["views"]
    assert (view["image"], view["box"], view["tokens"]) == (1, [0.5, 0, 1, 1], 4)


def test_a_heat_map_lies_where_the_view_does(qwen, problems, tmp_path):
    moved = [f"{POLICY},place=move"]
    diagnose(qwen, problems, tmp_path / "out", policies=moved, plan=DiagnoseOptions(moments=(95,)), max_new_tokens=30)
    (record,) = (row for row in lines(tmp_path / "out/traces.jsonl") if "half_view" in row["task"])
    heat = np.frombuffer(bytes.fromhex(record["heat"]), np.uint8).reshape(3, HEAT_SIDE, HEAT_SIDE)
    assert heat[1, :, HEAT_SIDE // 2 :].sum() == heat.sum() > 0


def test_a_trained_model_names_its_selector_but_does_not_import_it(folders, problems, tmp_path, script):
    train(problems, tmp_path / "out", model=str(folders["qwen2_vl"]), policy=SELECT, max_steps=1)
    script(model := tvc.load(tmp_path / "out"), "It is.\nLet me see the image again: So 5.")
    with pytest.raises(tvc.InputError, match=f"add --policy {SELECT}"):
        model.ask(IMAGES, QUESTION)
    assert model.ask(IMAGES, QUESTION, policy=SELECT).looks[0].views[0].box == (0.5, 0, 1, 1)


@pytest.mark.parametrize("view", [tvc.LookView(3), tvc.LookView(0, (0.5, 0, 0.5, 1)), (0, 0, 1, 1)])
def test_a_view_of_nothing_is_refused(qwen, view):
    class Wrong:
        def views(self, scene):
            return [view]

    with pytest.raises(tvc.InputError, match="of image 0 to 2, with a box in fractions"):
        qwen.ask(IMAGES, QUESTION, policy=tvc.Policy(when=tvc.parse_policy("when=every:1").when, select=Wrong()))
