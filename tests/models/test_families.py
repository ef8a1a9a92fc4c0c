"""Every family in every job, and a refusal for all else."""

import json
import re
from pathlib import Path

import pytest
from files import write_problems

import tvc
from tvc.diagnose.run import diagnose
from tvc.evaluate.run import evaluate

LONGROPE = {"rope_type": "longrope", "factor": 2.0, "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}


@pytest.mark.families
def test_a_family_is_evaluated_and_diagnosed(model, tmp_path):
    problems, policies = write_problems(tmp_path, "12"), ["when=every:9,select=diverse:0.5,max_looks=1"]
    scored = evaluate(model, problems, tmp_path / "eval", policies=policies, max_new_tokens=50)
    assert (scored["complete"], scored["policies"][0]["n"], scored["policies"][0]["looked"] > 0) == (True, 2, True)
    measured = diagnose(model, problems, tmp_path / "diagnosis", policies=policies, max_new_tokens=50)
    assert len(measured["attention"]) == 10
    assert all(0 < share < 1 for share in measured["attention"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "internvl_chat"}, r"`-hf` checkpoint.*use one of idefics3, .*gemma3"),
        ({"quantization": {"bits": 4}}, r"quantised.*idefics3, .*gemma3"),
        ({"text_config": {"quantization_config": {"quant_method": "fp8"}}}, "quantised"),
        ({"text_config": {"model_type": "mistral"}}, "'mistral'; use a model built on llama"),
        ({"text_config": {"rope_parameters": LONGROPE}}, "longrope rotary scaling"),
        ({"vision_feature_layer": -2}, "inner layer"),
    ],
)
def test_what_would_run_wrongly_is_refused(folders, tmp_path, change, message):
    for file in folders["internvl"].iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    config = json.loads((tmp_path / "config.json").read_text())
    text_config = config["text_config"] | change.get("text_config", {})
    (tmp_path / "config.json").write_text(json.dumps(config | change | {"text_config": text_config}))
    with pytest.raises(tvc.InputError, match=message):
        tvc.load(tmp_path, device="cpu")


def test_weights_that_were_quantised_without_saying_so_are_refused(folders, tmp_path):
    import torch
    from safetensors.torch import load_file, save_file

    for file in folders["qwen2_vl"].iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    weights = load_file(folders["qwen2_vl"] / "model.safetensors")
    name = next(name for name in weights if "q_proj.weight" in name)
    save_file(weights | {name: weights[name].to(torch.float8_e4m3fn)}, tmp_path / "model.safetensors")
    with pytest.raises(tvc.InputError, match="quantised"):
        tvc.load(tmp_path, device="cpu")


def test_no_family_is_named_outside_its_package_but_as_a_default():
    source = Path(tvc.__file__).parent
    naming = {
        (file.relative_to(source).as_posix(), line.strip())
        for file in source.rglob("*.py")
        for line in file.read_text().splitlines()
        if "models" not in file.relative_to(source).parts
        and re.search("qwen|gemma|internvl|idefics|smolvlm|deepstack", line, re.I)
    }
    assert [(name, line) for name, line in naming if "default" not in line and name != "engine/devices.py"] == []
