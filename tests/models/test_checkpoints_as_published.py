"""Folders as they are found on the hub, and as other tools save them."""

import json
import shutil

import peft
import pytest
import torch
from oracle import noise_image
from transformers import AutoModelForImageTextToText

import tvc

IMAGE = noise_image(0)


@pytest.fixture
def copy(folders, tmp_path):
    return shutil.copytree(folders["qwen2_vl"], tmp_path / "model")


def edit(path, change):
    content = json.loads(path.read_text())
    path.write_text(json.dumps(change(content)))


def tokens(model):
    return model.ask(IMAGE, "Why?", max_new_tokens=12).token_ids


def test_an_adapters_folder_answers_as_its_merged_model(folders, qwen, copy, tmp_path):
    torch.manual_seed(0)
    settings = peft.LoraConfig(r=4, lora_alpha=32, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(AutoModelForImageTextToText.from_pretrained(folders["qwen2_vl"]), settings)
    adapted.save_pretrained(tmp_path / "adapter")
    adapted.merge_and_unload().save_pretrained(copy)
    model = tvc.load(tmp_path / "adapter")
    assert tokens(model) == tokens(tvc.load(copy)) != tokens(qwen)
    assert (model.name, model.identity == qwen.identity) == (str(tmp_path / "adapter"), False)


def test_an_end_token_that_only_the_config_names_ends_a_reply(qwen, copy):
    expected = tokens(qwen)
    (copy / "generation_config.json").unlink()
    edit(copy / "config.json", lambda config: config | {"eos_token_id": expected[3]})
    assert tokens(tvc.load(copy)) == expected[: expected.index(expected[3])]


def test_pixel_limits_may_stand_inside_the_size(qwen, copy):
    limits = {"min_pixels": 56 * 56, "max_pixels": 28 * 28 * 100}
    edit(
        copy / "preprocessor_config.json",
        lambda own: {name: own[name] for name in own.keys() - limits} | {"size": limits},
    )
    assert tvc.load(copy).family.native_grid((900, 700), None) == qwen.family.native_grid((900, 700), None)


def test_a_missing_tokenizer_is_named(copy):
    (copy / "tokenizer.json").unlink()
    with pytest.raises(tvc.InputError, match="tokenizer"):
        tvc.load(copy)
