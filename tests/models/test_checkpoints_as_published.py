"""Folders as they are found on the hub, and as other tools save them."""

import json
import shutil

import peft
import pytest
import torch
from oracle import noise_image
from transformers import AutoModelForImageTextToText
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

import tvc
from tvc.core.context import View
from tvc.core.images import load_picture
from tvc.core.problem import Turn
from tvc.engine.remote.tower import Tower
from tvc.models.checkpoint import find_checkpoint
from tvc.models.family import open_family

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


def test_a_template_that_takes_parts_from_the_user_alone_gets_the_others_as_text(folders):
    chat = tvc.load(folders["glm4v"]).family.chat
    markup = chat.opening(
        [Turn("system", "Be brief."), Turn("user", "A?"), Turn("assistant", "B."), Turn("user", "C?")]
    )
    assert markup == "[gMASK]<sop><|system|>\nBe brief.<|user|>\nA?<|assistant|>\nB.<|user|>\nC?<|assistant|>\n"


def test_a_small_image_is_enlarged_as_the_processor_would_with_that_least_size(folders):
    trace = tvc.load(folders["qwen2_vl"], min_image_tokens=80).ask(IMAGE, "Why?", max_new_tokens=1)
    processor = Qwen2VLImageProcessorPil(min_pixels=80 * 28**2, max_pixels=100 * 28**2)
    assert trace.prompt_image_tokens == processor(images=[IMAGE])["image_grid_thw"].prod() // 4 >= 80
    with pytest.raises(tvc.InputError, match="leave out --min-image-tokens"):
        tvc.load(folders["gemma3"], min_image_tokens=80)


@pytest.mark.families("idefics3", "qwen2_vl", "qwen3_vl", "internvl", "glm4v")
def test_the_tower_loads_without_the_files_of_the_layers(folder, model, oracle, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "sharded", ignore=shutil.ignore_patterns("*.safetensors"))
    oracle.model.save_pretrained(copy, max_shard_size="20KB")
    files = json.loads((copy / "model.safetensors.index.json").read_text())["weight_map"]
    (copy / next(file for name, file in files.items() if "layers.1.mlp.down_proj" in name)).unlink()
    view = View(load_picture(IMAGE), pool=2)
    cells = Tower(open_family(find_checkpoint(str(copy)))).cells(view)
    assert torch.equal(cells, model.engine.cells(view))
    assert cells.shape[1] == model.family.feature_width
