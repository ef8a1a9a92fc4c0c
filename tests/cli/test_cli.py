import json
import shutil
import subprocess
import sys

import pytest
from oracle import noise_image
from safetensors.torch import load_file, save_file

from tvc.cli.main import run


@pytest.fixture
def image(tmp_path):
    noise_image(0).save(path := tmp_path / "a chärt.png")
    return str(path)


@pytest.fixture
def checkpoint(folders, tmp_path):
    return shutil.copytree(folders["qwen2_vl"], tmp_path / "model")


def tvc(*arguments, prelude=""):
    command = [sys.executable, "-c", f"{prelude}\nfrom tvc.cli.main import main; main()", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def test_json_is_one_object_and_equals_the_python_api(folders, qwen, image):
    options = ["--policy", "paper", "--max-new-tokens", 100, "--device", "cpu", "--json"]
    result = tvc("ask", image, image, "Why?", "--model", folders["qwen2_vl"], *options)
    assert (result.returncode, result.stderr[:13], result.stderr.count("\n")) == (0, "Model on cpu ", 1)
    printed = json.loads(result.stdout)
    assert printed == qwen.ask([image, image], "Why?", policy="paper", max_new_tokens=100).to_dict()
    assert {"token_index", "place", "image_tokens"} <= set(printed["looks"][0])


def test_a_look_is_marked_where_it_happens_and_escapes_stay_text(folders, qwen, script, image, capsys):
    script(qwen, "It is \x1b[2Jtall. It is red.")
    assert run(["ask", image, "Why?", "--model", str(folders["qwen2_vl"]), "--policy", "when=every:2,max_looks=1"]) == 0
    first, bridge, marker, last = capsys.readouterr().out.splitlines()
    assert (first, bridge, last) == ("It is \\x1b[2Jtall.", "Let me see the image again:", "It is red.")
    assert marker.endswith("(every:2, append): image pooled 4x4, 4 tokens]")


def test_a_text_only_question_says_why_it_took_no_look(folders, capsys):
    assert run(["ask", "Why?", "--model", str(folders["idefics3"]), "--max-new-tokens", "3"]) == 0
    assert "No look: there is no image" in capsys.readouterr().err


def test_samples_are_listed(folders, capsys):
    options = ["--samples", "3", "--temperature", "1", "--max-new-tokens", "9", "--json"]
    assert run(["ask", "Why?", "--model", str(folders["idefics3"]), *options]) == 0
    assert len({sample["text"] for sample in json.loads(capsys.readouterr().out)["samples"]}) == 3


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--help"], 0, ""),
        (["ask", "missing.png", "Why?"], 2, "No such file"),
        (["ask", __file__, "Why?"], 2, "not a readable image"),
        (["ask", "chart.png"], 2, "question is missing"),
        (["ask", "Why?", "--policy", "papre"], 2, "did you mean 'paper'"),
        (["ask", "Why?", "--temprature", "1"], 2, "--temperature"),
        (["ask", "Why?", "--device", "gpu"], 2, "Unknown device"),
        (["ask", "Why?", "--model", "./nowhere"], 2, "not a folder"),
        (["ask", "Why?", "--model", "{other}"], 2, "family 'llava'; use one of idefics3"),
    ],
)
def test_help_and_bad_input_need_no_torch(tmp_path, arguments, status, message):
    (tmp_path / "config.json").write_text('{"model_type": "llava"}')
    words = [word.replace("{other}", str(tmp_path)) for word in arguments]
    result = tvc(*words, prelude="import sys; sys.modules['torch'] = None")
    assert result.returncode == status
    assert message in result.stderr
    assert len(result.stderr.splitlines()) == (1 if status else 0)


def assert_refused(capsys, checkpoint, message, question="Why?"):
    assert run(["ask", question, "--model", str(checkpoint)]) == 2
    captured = capsys.readouterr()
    (line,) = captured.err.splitlines()
    assert message in line
    assert not captured.out


def test_a_prompt_beyond_the_context_is_refused_before_weights_are_read(checkpoint, capsys):
    (checkpoint / "model.safetensors").unlink()
    assert_refused(capsys, checkpoint, "the context holds 2,048", question="Q" * 3000)


def test_a_missing_weight_is_not_filled_in_at_random(checkpoint, capsys):
    weights = load_file(checkpoint / "model.safetensors")
    save_file({name: value.clone() for name, value in weights.items() if "up_proj" not in name}, checkpoint / "new")
    (checkpoint / "new").replace(checkpoint / "model.safetensors")
    assert_refused(capsys, checkpoint, "2 weights are missing")


@pytest.mark.parametrize("file", ["model.safetensors", "tokenizer.json", "config.json"])
def test_a_damaged_checkpoint_is_named(checkpoint, capsys, file):
    (checkpoint / file).write_bytes((checkpoint / file).read_bytes()[:300])
    assert_refused(capsys, checkpoint, str(checkpoint))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda config: config.update(quantization_config={"quant_method": "awq"}), "quantised"),
    ],
)
def test_a_model_that_would_run_wrongly_is_refused(checkpoint, capsys, change, message):
    change(config := json.loads((checkpoint / "config.json").read_text()))
    (checkpoint / "config.json").write_text(json.dumps(config))
    assert_refused(capsys, checkpoint, message)
