"""The invariants: what the engine computes is what stock `transformers` computes on the rebuilt sequence."""

import random

import numpy as np
import pytest
import torch
from agreement import QUESTION, assert_logits_match
from oracle import Oracle, noise_image
from tiny_models import save_gemma3, save_glm4v, save_idefics3, save_internvl, save_qwen2_vl

import tvc
from tvc.models.families.qwen2_vl import Qwen2VL
from tvc.models.family import Family


@pytest.mark.parametrize("compressor", ["pool=1", "pool=2", "pool=4", "select=attended:0.3", "select=diverse:0.3"])
@pytest.mark.parametrize("place", ["move", "append", "turn"])
@pytest.mark.families
def test_logits_after_a_look_equal_transformers(model, oracle, logits_seen, monkeypatch, place, compressor):
    monkeypatch.setattr("tvc.policy.look_scheduler.MAX_WAIT_TOKENS", 0)
    images = [noise_image(0), noise_image(1, (90, 260))]
    policy = f"when=every:5,place={place},{compressor},max_looks=2"
    trace = model.ask(images, QUESTION, policy=policy, max_new_tokens=30)
    assert len(trace.looks) == 2
    assert_logits_match(oracle, logits_seen, images, trace)
    cells = [oracle.image(image, trace.looks[0].pool)[1][..., 0].numel() for image in images]
    share = 0.3 if "select" in compressor else 1
    assert trace.looks[0].image_tokens == sum(int(share * count + 0.5) for count in cells)


def _as_text(family, ids, grid):
    return np.arange(len(ids))[:, None]


def _without_deepstack(family, view, features, compress=Family.compress):
    return compress(family, view, features)[:, : family.text_config.hidden_size]


@pytest.mark.parametrize(
    ("name", "part", "broken"),
    [
        *(
            (name, "families.qwen2_vl.Qwen2VL.positions", _as_text)
            for name in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5")
        ),
        ("qwen3_vl", "families.qwen3_vl.Qwen35.rope_axes", Qwen2VL.rope_axes),
        *((name, "family.Family.compress", _without_deepstack) for name in ("qwen3_vl", "qwen3_vl_moe")),
        ("gemma3", "families.gemma3.Gemma3.cells_see_ahead", False),
        ("gemma4", "packed.sees_ahead", lambda *_: True),
    ],
)
def test_that_test_notices_a_familys_trap(folders, logits_seen, monkeypatch, name, part, broken):
    monkeypatch.setattr(f"tvc.models.{part}", broken)
    model, oracle = tvc.load(folders[name], device="cpu"), Oracle(folders[name])
    with pytest.raises(AssertionError, match="Tensor-likes are not close"):
        test_logits_after_a_look_equal_transformers(model, oracle, logits_seen, monkeypatch, "move", "pool=2")


@pytest.mark.families
def test_a_prompt_may_be_cut_into_passes_anywhere(folder, oracle, logits_seen):
    model = tvc.load(folder, device="cpu", max_batch=1)
    model.engine.scheduler._max_step_tokens = 7
    trace = model.ask(noise_image(0), QUESTION, policy="when=every:5,pool=1,max_looks=1", max_new_tokens=45)
    assert trace.looks
    assert_logits_match(oracle, logits_seen, [noise_image(0)], trace)


@pytest.mark.families
def test_transformers_forward_pass_runs_every_family_as_it_would_on_several_gpus(
    folder, oracle, logits_seen, monkeypatch
):
    monkeypatch.setattr("tvc.engine.transformers_decoder._KEYS_AT_ONCE", 500)
    problems = [([noise_image(seed)], QUESTION) for seed in range(3)] + [([noise_image(3, (60, 60))], QUESTION)]
    traces = tvc.load(folder, decoder="transformers").ask_many(
        problems, policy="when=every:5,max_looks=1", max_new_tokens=45
    )
    for (images, _), trace in zip(problems, traces, strict=True):
        assert trace.looks
        assert_logits_match(oracle, logits_seen, images, trace)


@pytest.mark.parametrize("show", ["nothing", "blank"])
@pytest.mark.parametrize("place", ["append", "turn"])
def test_controls_equal_transformers(model, oracle, logits_seen, place, show):
    trace = model.ask(noise_image(0), QUESTION, policy=f"paper,place={place},show={show}", max_new_tokens=100)
    assert (trace.looks[0].image_tokens == 0) == (show == "nothing")
    assert_logits_match(oracle, logits_seen, [noise_image(0)], trace)


@pytest.mark.parametrize("images", [[], [noise_image(2)], [noise_image(3, (40, 30)), noise_image(4, (500, 170))]])
@pytest.mark.families
def test_without_looks_the_tokens_are_transformers_own(model, oracle, images):
    penalty = 1.3 if len(images) == 1 else 1.0
    trace = model.ask(images, QUESTION, policy="none", max_new_tokens=40, repetition_penalty=penalty)
    assert trace.token_ids == oracle.generate(QUESTION, images, 40, repetition_penalty=penalty)
    assert trace.text == oracle.tokenizer.decode(trace.token_ids, skip_special_tokens=True)
    assert trace.prompt_tokens == oracle.inputs(QUESTION, images)["input_ids"].shape[1]


@pytest.mark.parametrize(
    "save",
    [
        lambda folder: save_qwen2_vl(folder, torch.bfloat16, tied=True),
        lambda folder: save_idefics3(folder, torch.bfloat16),
        lambda folder: save_idefics3(folder, torch.float16),
        lambda folder: save_gemma3(folder, torch.float32, tied=True),
        lambda folder: save_internvl(folder, torch.bfloat16, language="qwen2"),
    ],
)
def test_half_precision_checkpoints_lose_nothing_in_float32(tmp_path, logits_seen, save):
    folder = save(tmp_path)
    trace = tvc.load(folder, device="cpu", dtype="float32").ask(
        noise_image(0), QUESTION, policy="paper", max_new_tokens=90
    )
    assert trace.looks
    assert_logits_match(Oracle(folder), logits_seen, [noise_image(0)], trace)


@pytest.mark.parametrize(
    ("policy", "temperature"),
    [
        ("every:9,place=move,pool=2", 0),
        ("every:9,place=turn,pool=1", 1),
        ("attention:1+margin:0.2,select=attended:0.2", 0),
    ],
)
@pytest.mark.families("idefics3", "qwen3_vl", "qwen3_5", "gemma3")
def test_batching_reuse_and_preemption_change_no_token(folder, policy, temperature):
    problems = [([noise_image(seed % 3)] if seed % 4 else None, "Why so? " * (1 + seed**2)) for seed in range(7)]
    options = {"policy": f"when={policy},max_looks=1", "temperature": temperature}
    alone = tvc.load(folder, device="cpu", max_batch=1)
    expected = []
    for problem in problems:
        alone.engine.scheduler.restart()
        expected.append(alone.ask(*problem, max_new_tokens=80, **options))

    crowded = tvc.load(folder, device="cpu", cache_tokens=768)
    order = random.Random(0).sample(range(7), 7)
    traces = crowded.ask_many([problems[index] for index in order], max_new_tokens=80, **options)
    assert traces == [expected[index] for index in order]
    scheduler = crowded.engine.scheduler
    assert scheduler.preemptions > 0
    assert scheduler.pool.available == scheduler.pool.size


@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl"])
def test_the_tuned_decoders_logits_do_not_depend_on_the_batch_by_one_bit(folders, name, logits_seen):
    folder = folders[name]
    problems = [(noise_image(seed), "Why so? " * 9 * seed) for seed in range(1, 9)]
    tvc.load(folder, device="cpu", max_batch=1).ask_many(problems, max_new_tokens=20)
    alone = dict(logits_seen)
    logits_seen.clear()
    tvc.load(folder, device="cpu").ask_many(problems, max_new_tokens=20)
    assert all(torch.equal(logits_seen[ids], logits) for ids, logits in alone.items())


def test_the_cache_tells_apart_images_with_equal_placeholders(model, oracle):
    traces = [model.ask(noise_image(seed), QUESTION, policy="none", max_new_tokens=20) for seed in (11, 12)]
    assert traces[0].token_ids != traces[1].token_ids
    assert traces[1].token_ids == oracle.generate(QUESTION, [noise_image(12)], 20)


def test_the_cache_tells_apart_poolings_with_equal_placeholders(model, oracle, logits_seen):
    image = noise_image(0, (168, 168))  # 6x6 cells in every family: kernels 3 and 4 both leave 2x2
    for pool in (3, 4):
        trace = model.ask(image, QUESTION, policy=f"paper,place=append,pool={pool}", max_new_tokens=100)
        assert_logits_match(oracle, logits_seen, [image], trace)


EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "head_dim": 32}


@pytest.mark.parametrize(("kind", "text"), [("Glm4vMoe", EXPERTS), ("Glm46V", {})])
def test_later_glms_equal_transformers_after_a_look(tmp_path, logits_seen, monkeypatch, kind, text):
    folder = save_glm4v(tmp_path, kind=kind, **text)
    model, oracle = tvc.load(folder), Oracle(folder)
    test_logits_after_a_look_equal_transformers(model, oracle, logits_seen, monkeypatch, "move", "pool=2")
