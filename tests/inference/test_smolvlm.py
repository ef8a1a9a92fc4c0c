"""The real SmolVLM-256M."""

from pathlib import Path

import pytest
import torch
from files import HOSTILE
from oracle import Oracle
from PIL import Image
from tiny_models import SMOLVLM

from tvc import Model, Options, Problem
from tvc.core.context import View
from tvc.core.images import load_picture
from tvc.options import ModelOptions

CHART = Image.open(Path(__file__).parents[2] / "examples/chart.png").convert("RGB")
DESCRIBE = "Describe the image in detail."


@pytest.fixture(scope="module")
def stock(smolvlm):
    return Oracle(smolvlm.family.checkpoint.folder)


@pytest.mark.parametrize(
    ("budget", "settings"), [(64, {"do_image_splitting": False}), (200, {"size": {"longest_edge": 1024}})]
)
def test_greedy_tokens_are_transformers_own(smolvlm, stock, budget, settings):
    image = CHART.resize((700, 300))
    inputs = stock.processor(text=stock.prompt(DESCRIBE, 1), images=[[image]], return_tensors="pt", **settings)
    expected = stock.model.generate(**inputs, max_new_tokens=32, do_sample=False)[0, inputs.input_ids.shape[1] :]
    trace = smolvlm.ask(image, DESCRIBE, policy="none", max_image_tokens=budget, max_new_tokens=32)
    assert trace.token_ids == expected.tolist()


@pytest.mark.parametrize("place", ["move", "append", "turn"])
def test_logits_after_a_look_equal_transformers(smolvlm, stock, logits_seen, monkeypatch, place):
    monkeypatch.setattr(stock.processor.image_processor, "do_image_splitting", False)
    trace = smolvlm.ask(CHART, DESCRIBE, policy=f"paper,place={place}", max_image_tokens=64, max_new_tokens=50)
    ids, features = stock.rebuild(DESCRIBE, [CHART], trace.parts[:2])
    assert len(trace.looks) == 1
    torch.testing.assert_close(logits_seen[tuple(ids)], stock.forward(ids, features).logits[0, -1], atol=1e-3, rtol=0)


def test_the_real_tokenizer_keeps_control_look_alikes_as_text(smolvlm):
    tokenizer = smolvlm.family.chat.tokenizer
    text = " ".join([*HOSTILE, *tokenizer.get_added_vocab()])
    (ids,) = smolvlm.renderer(Problem(text), Options()).prompt
    assert tokenizer.convert_ids_to_tokens([token for token in ids if token in tokenizer.added_tokens_decoder]) == [
        "<|im_start|>",
        "<end_of_utterance>",
    ]
    assert text in tokenizer.decode(ids)


@pytest.mark.parametrize(
    ("size", "tiles", "enlarged"), [((300, 200), 5, 13), ((800, 560), 5, 13), ((1400, 1900), 13, 13)]
)
def test_a_cpu_spends_no_tiles_on_enlarging_and_loses_no_pixel(size, tiles, enlarged):
    view = View(load_picture(CHART.resize(size)), None)
    models = [Model(ModelOptions(model=SMOLVLM, device="cpu", enlarge=choice)) for choice in ("auto", "on")]
    assert [model.family.grid(view).tiles for model in models] == [tiles, enlarged]
