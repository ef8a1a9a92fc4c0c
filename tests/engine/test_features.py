"""No pixels are encoded twice, and nobody waits for another's image."""

import os
import shutil
from pathlib import Path

import diskcache
import pytest
import torch
from oracle import noise_image
from PIL import Image
from safetensors.torch import load_file, save_file
from servers import asking, serving
from traces import rows

import tvc
from tvc.engine.protocol import Request
from tvc.train import train


@pytest.fixture
def load(folders):
    """A new model, and a list of the tiles that it encodes."""

    def load(**options):
        model, tiles = tvc.load(folders["idefics3"], **options), []
        encode = model.family.encode
        model.family.encode = lambda encoder, pixels, grid: tiles.extend(pixels) or encode(encoder, pixels, grid)
        return model, tiles

    return load


def ask(model, image=None):
    return model.ask(image or noise_image(0), "Why?", max_new_tokens=9)


def cache_files():
    return [file for file in Path(os.environ["TVC_CACHE"]).rglob("*") if file.is_file()]


def test_a_later_command_encodes_nothing_again_unless_told_to_or_its_precision_differs(load):
    (first, before), (second, after) = load(), load()
    assert (ask(first) == ask(second), bool(before), after) == (True, True, [])
    for options in ({"feature_cache": "off"}, {"dtype": "float16"}):
        other, tiles = load(**options)
        assert (bool(ask(other)), len(tiles)) == (True, len(before))


@pytest.mark.parametrize("damaged", [".val", ".db"])
def test_a_damaged_cache_is_computed_again(load, monkeypatch, damaged):
    monkeypatch.setitem(diskcache.core.DEFAULT_SETTINGS, "disk_min_file_size", 0)
    first, before = load()
    expected = ask(first)
    first.engine.features.disk._cache.close()
    for file in (file for file in cache_files() if file.suffix == damaged):
        file.write_bytes(file.read_bytes()[:-9] + b"\xff" * 9 if damaged == ".val" else b"damaged" * 99)
    second, after = load()
    assert (ask(second), len(after)) == (expected, len(before))


def test_equal_tiles_are_encoded_once(load):
    model, tiles = load(feature_cache="off")
    ask(model, Image.new("RGB", (190, 140), "white"))
    assert len(tiles) == 1 < model.family.native_grid((190, 140), None).tiles


def test_a_server_keeps_no_features_on_disk(load):
    with serving(load()[0]) as client:
        client.chat.completions.create(model="tiny", messages=asking("Why?", noise_image(0)), max_tokens=2)
    assert cache_files() == []


def test_a_reply_goes_on_between_the_tiles_of_anothers_image(load, monkeypatch):
    monkeypatch.setattr("tvc.engine.local._ENCODING_S", 0)
    model, tiles = load(speculate="off")
    text, image = (model.renderer(tvc.Problem("Why?", each), tvc.Options()).prompt for each in (None, noise_image(0)))
    with model.engine.generate(Request(image, 9)) as slow, model.engine.generate(Request(text, 9)) as quick:
        for _ in range(3):
            model.engine.step()
        assert (len(tiles), len(quick.ids), slow.ids) == (3, 3, [])


def test_infinite_features_fail_only_their_own_request(load, monkeypatch):
    model, question = load()[0], {"system": "Be brief. " * 9, "max_new_tokens": 9}
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="features are not finite"):
        patch.setattr(model.family, "connect", lambda *_: torch.full((1, 9, 9), torch.inf))
        model.ask(noise_image(1), "Why?", **question)
    assert model.ask(noise_image(0), "Why?", **question) == load()[0].ask(noise_image(0), "Why?", **question)


def test_training_and_the_trained_model_encode_nothing_that_was_asked_about_before(
    load, folders, tmp_path, monkeypatch
):
    ask(load(enlarge="on")[0])
    monkeypatch.delattr("tvc.models.families.idefics3.by_tile")
    train(rows(tmp_path, 1), tmp_path / "out", model=str(folders["idefics3"]), max_steps=1)
    assert ask(tvc.load(tmp_path / "out")).completion_tokens


def test_another_encoders_features_are_not_taken(load, folders, tmp_path):
    ask(load()[0])
    weights = load_file(shutil.copytree(folders["idefics3"], tmp_path / "other") / "model.safetensors")
    next(weight for name, weight in weights.items() if "vision_model.post_layernorm" in name).add_(1)
    save_file(weights, tmp_path / "other/model.safetensors")
    assert ask(tvc.load(tmp_path / "other")) == ask(tvc.load(tmp_path / "other", feature_cache="off")) != ask(load()[0])
