"""Whole jobs on a GPU, against the same on the CPU. `make test` pretends one; `make test-gpu` takes a real one."""

import json
import sys
from contextlib import nullcontext

import pytest
import torch
from agreement import QUESTION
from files import write_problems
from oracle import Oracle, noise_image
from pretend_gpu import pretend_gpu
from servers import asking, fetch, serving
from tiny_models import save_qwen2_vl
from traces import RESPONSE, rows

import tvc
from tvc.diagnose.run import diagnose
from tvc.engine.cuda.cache import CudaCache
from tvc.evaluate import evaluate
from tvc.train.run import train

GPU, IS_REAL = "cuda", torch.cuda.is_available()
JSON = {"Content-Type": "application/json"}


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with nullcontext() if IS_REAL else pretend_gpu(monkeypatch):
        yield


@pytest.mark.parametrize(
    "options",
    [
        {"policy": "paper", "repetition_penalty": 1.2},
        {"policy": "when=attention:1+margin:0.2,select=attended:0.2,max_looks=1"},
        {"policy": "when=every:9,select=diverse:0.3,max_looks=2", "temperature": 1, "top_p": 0.9},
        {"policy": "zoom,contrast=1"},
    ],
)
@pytest.mark.families("qwen2_vl", "gemma3")
def test_a_crowded_gpu_writes_the_cpus_tokens_in_float32(folder, model, options):
    problems = [([noise_image(seed % 3)] if seed % 4 else None, "Why so? " * (1 + seed**2)) for seed in range(7)]
    crowded = tvc.load(folder, device=GPU, cache_tokens=768)
    ours, expected = (
        each.ask_many(problems, max_new_tokens=80 if IS_REAL else 20, **options) for each in (crowded, model)
    )
    assert [trace.token_ids for trace in ours] == [trace.token_ids for trace in expected]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_as_close_to_float32_as_transformers_own(tmp_path, logits_seen, dtype):
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
    sizes = {"hidden_size": 896, "num_attention_heads": 7, "num_key_value_heads": 1, "initializer_range": 0.04}
    folder = save_qwen2_vl(tmp_path, dtype, rope_parameters=rope, **sizes)
    problems = [(None, "Why so? " * count) for count in range(1, 200 if IS_REAL else 30, 5)]
    tvc.load(folder, device=GPU).ask_many(problems, max_new_tokens=20)
    contexts, stock = list(logits_seen)[::40], Oracle(folder).model.to(GPU)

    def logits():
        return torch.stack([stock(torch.tensor([ids], device=GPU)).logits[0, -1].float().cpu() for ids in contexts])

    exact = logits()
    for weight in stock.parameters():
        weight.data = weight.data.to(dtype)
    assert (torch.stack([logits_seen[ids] for ids in contexts]) - exact).norm() < 1.2 * (logits() - exact).norm()


@pytest.mark.families(*(() if IS_REAL else ["qwen3_vl"]))
def test_training_follows_the_cpus_losses(folder, tmp_path):
    def losses(device, dtype):
        out = tmp_path / f"{device} {dtype}"
        summary = train(rows(tmp_path, 3), out, model=str(folder), device=device, dtype=dtype, epochs=2)
        return summary["first_loss"], summary["last_loss"]

    expected = losses("cpu", "float32")
    assert losses(GPU, "float32") == pytest.approx(expected, rel=2e-3)
    assert losses(GPU, "bfloat16") == pytest.approx(expected, rel=5e-2)


@pytest.mark.parametrize("rank", [0, 32] if IS_REAL else [32])
def test_a_model_trained_there_calls_for_its_image_when_served(folders, tmp_path, rank):
    settings = {"learning_rate": 3e-3, "max_steps": 120, "batch_size": 1, "lora_rank": rank}
    settings |= {"save_minutes": 0.02} if IS_REAL else {}  # a checkpoint is copied on CUDA's own streams
    train(rows(tmp_path, 1), tmp_path / "out", model=str(folders["qwen2_vl"]), device=GPU, **settings)
    with serving(tvc.load(tmp_path / "out", device=GPU)) as client:
        reply = client.chat.completions.create(model="tiny", messages=asking(QUESTION, noise_image(0)))
    # LoRA cannot teach the end token, whose row in a tiny model's output matrix is zero.
    expected = RESPONSE.replace("tall.", "tall. A chart.").split()
    assert (reply.choices[0].message.content.split()[: len(expected) - 1], len(reply.choices[0].looks)) == (
        expected[:-1],
        1,
    )


@pytest.mark.families("qwen2_vl")
def test_a_diagnosis_equals_the_cpus(folder, model, tmp_path):
    noise_image(0).save(tmp_path / "a.png")
    problems = [{"question": f"Why {number}?", "image": str(tmp_path / "a.png"), "answer": "1"} for number in range(3)]
    found = {}
    for name, each in (("gpu", tvc.load(folder, device=GPU)), ("cpu", model)):
        summary = diagnose(each, problems, tmp_path / name, max_new_tokens=40)
        records = map(json.loads, (tmp_path / name / "traces.jsonl").read_text().splitlines())
        found[name] = summary["attention"], {record["id"]: record["cuts"] for record in records}
    assert found["gpu"][0] == pytest.approx(found["cpu"][0], abs=1e-3)
    assert found["gpu"][1] == found["cpu"][1]


@pytest.mark.families
def test_without_triton_every_family_gives_the_cpus_tokens_for_a_batch_of_images(folder, model, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, "tvc.engine.cuda.kernels", raising=False)
    problems = [(noise_image(seed, (60 + 30 * seed, 140)), QUESTION) for seed in range(6 if IS_REAL else 3)]
    there = tvc.load(folder, device=GPU)
    assert there.engine.decoder_name == "transformers"
    assert there.ask_many(problems, max_new_tokens=5) == model.ask_many(problems, max_new_tokens=5)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_self_test_passes_our_kernels_and_catches_a_wrong_one(folders, monkeypatch, dtype):
    assert tvc.load(folders["qwen2_vl"], device=GPU, dtype=dtype).engine.decoder_name == "fused"
    attention = CudaCache.attention
    monkeypatch.setattr(CudaCache, "attention", lambda cache, batch, cos, sin: attention(cache, batch, cos, -sin))
    assert tvc.load(folders["qwen2_vl"], device=GPU, dtype=dtype).engine.decoder_name == "transformers"


def test_a_run_records_the_context_that_fits_and_keeps_no_features_on_the_gpu(folders, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda *_: (2**22, 2**30))
    there = tvc.load(folders["qwen2_vl"], device=GPU)
    evaluate(there, write_problems(tmp_path, "1"), tmp_path / "out", policies=["none"], max_new_tokens=2)
    assert json.loads((tmp_path / "out/settings.json").read_text())["context"] == there.context_length == 1024
    assert {features.device.type for features in there.engine.features._recent.values()} == {"cpu"}


def test_a_server_whose_gpu_has_failed_is_not_healthy(folders, monkeypatch):
    def fail(*_):
        raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")

    with serving(there := tvc.load(folders["qwen2_vl"], device=GPU)) as client:
        assert fetch(client, None, "/health")[0] == 200
        monkeypatch.setattr(there.family, "encode", fail)
        status, told = fetch(client, {"model": "tiny", "messages": asking(QUESTION, noise_image(0))}, **JSON)
        assert (status, "scale it down" in told, fetch(client, None, "/health")[0]) == (500, False, 503)


def test_a_job_that_cannot_fit_is_refused_before_its_weights_are_read(folders, tmp_path, monkeypatch):
    monkeypatch.setattr("tvc.models.family.Family.count_weights", lambda _: 10**12)
    monkeypatch.delattr("tvc.models.family.Family.load_weights")
    with pytest.raises(tvc.InputError, match=r"weights need 3,725.* name a smaller --model"):
        tvc.load(folders["qwen2_vl"], device=GPU)
    with pytest.raises(tvc.InputError, match="add --lora-rank"):
        train(rows(tmp_path, 1), tmp_path / "out", model=str(folders["qwen2_vl"]), device=GPU)
