"""What is learnt: the same tokens as at inference, and the same gradients as stock `transformers`."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from oracle import Oracle, noise_image
from safetensors.torch import save_file
from tiny_models import save_idefics3
from traces import BRIDGE, QUESTION, RESPONSE, rows, weights_of

import tvc
from tvc.core.images import load_picture
from tvc.core.problem import Turn
from tvc.core.prompts import word
from tvc.data.examples import Example, Revisit
from tvc.engine import local
from tvc.engine.cpu.training_attention import attend_causally
from tvc.grading.key import AnswerKey
from tvc.models.flat import flatten
from tvc.models.renderer import Renderer
from tvc.train import loss as chunked
from tvc.train.batches import batches, deal
from tvc.train.corpus import Entry
from tvc.train.options import TrainOptions
from tvc.train.products import speed_up_linears
from tvc.train.run import train
from tvc.train.sequences import as_trace, sequences
from tvc.train.trainable import Pack, TrainableModel
from tvc.train.trainer import Trainer
from tvc.train.weights import load_trainable

OPTIONS = tvc.Options()
LOOKS = (Revisit(16, "A chart of fruit."), Revisit(RESPONSE.index(" The answer")))


def example(**changes):
    return replace(Example("1", QUESTION, (), RESPONSE, AnswerKey(()), LOOKS), **changes)


def laid_out(family, policy="auto", images=(0,), **changes):
    pictures = tuple(load_picture(noise_image(seed)) for seed in images)
    return sequences(family, example(**changes), pictures, OPTIONS, TrainOptions(policy=policy).look_policy)


def supervised_text(family, found):
    flats = [(flatten(sequence.context, family).ids, sequence.targets) for sequence in found]
    return [family.chat.tokenizer.decode(ids[target]) for ids, targets in flats for target in targets]


def packed(family, stock, found):
    encoder = family.vision(stock).encoder
    return Pack(
        family, found, lambda picture, grid: family.encode(encoder, family.preprocess(picture.pixels(), grid), grid)
    )


def run_student(family, found, recompute=False):
    stock, _ = load_trainable(family, 0)
    return stock, *TrainableModel(family, stock).train()(packed(family, stock, found), recompute)


@pytest.mark.parametrize("layout", ["place=move", "place=append", "place=turn", "select=half_view:RightHalf"])
@pytest.mark.families
def test_training_log_probabilities_equal_the_engines(model, oracle, monkeypatch, layout):
    """The engine is made to write the example, and its own trigger and layout take the looks."""
    family, images = model.family, [noise_image(0), noise_image(1, (90, 260))]
    pictures, policy = tuple(map(load_picture, images)), TrainOptions(policy=f"pool=2,{layout}").look_policy
    written = as_trace(Renderer(family, tvc.Problem(QUESTION, pictures), OPTIONS), example(), policy)
    remaining, expected = iter(written.token_ids), []

    def dictate(logits, generations, _):
        tokens = [next(remaining) for _ in generations]
        expected.extend(-row.float().log_softmax(-1)[token] for row, token in zip(logits, tokens, strict=True))
        return torch.tensor(tokens)

    monkeypatch.setattr(local, "sample", dictate)
    monkeypatch.setattr(model.engine._speculator, "_most_rows", 0)  # a draft would use up dictation past a look
    trace = model.ask(images, QUESTION, policy=policy)
    assert trace.looks == written.looks
    assert len(trace.looks) == 2

    found = sequences(family, example(), pictures, OPTIONS, policy)
    assert len(found) == (3 if "move" in layout else 1)
    _, _, losses = run_student(family, found)
    torch.testing.assert_close(losses, torch.stack(expected), atol=oracle.tolerance, rtol=0)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.families
def test_without_looks_loss_and_gradients_equal_transformers(model, folder, recompute):
    family, oracle = model.family, Oracle(folder)
    oracle.model.requires_grad_(True)
    found, expected = [], 0
    for seeds, response in (((0,), RESPONSE), ((), "Tall."), ((1, 2), "The bar is tall.")):
        (sequence,) = laid_out(family, "none", seeds, response=response, looks=())
        reply = flatten(sequence.context, family).ids[sequence.targets[0]].tolist()
        expected += oracle.summed_loss(QUESTION, [noise_image(seed) for seed in seeds], reply)
        found.append(sequence)
    expected.backward()
    stock, total, _ = run_student(family, found, recompute)
    total.backward()

    torch.testing.assert_close(total, expected, rtol=1e-5, atol=0)
    frozen = set(family.vision(stock).encoder.parameters())
    for (name, ours), theirs in zip(stock.named_parameters(), oracle.model.parameters(), strict=True):
        if ours in frozen:
            assert ours.grad is None
        else:
            assert (ours.grad - theirs.grad).norm() <= 1e-3 * theirs.grad.norm() + 1e-5, name


def test_the_loss_covers_the_assistants_text_and_end_only(model):
    family = model.family
    lead, end = family.chat.around_reply[0], family.chat.tokenizer.eos_token
    assert supervised_text(family, laid_out(family)) == [
        f"{lead}The bar is tall.\n{BRIDGE}",
        f"\nA chart of fruit. Wait, it is not clear.\n{BRIDGE}",
        f" The answer is 5.{end}",
    ]
    assert supervised_text(family, laid_out(family, "none")) == [lead + RESPONSE + end]
    assert supervised_text(family, laid_out(family, images=())) == [lead + RESPONSE + end]


@pytest.mark.parametrize(
    ("response", "learnt"),
    [
        ("<think>\nTall.\n</think>\n\nIt is 5.", "Tall.\n</think>\n\nIt is 5."),
        ("Tall. So we get\n$$\n\\boxed{5}\n$$\nDone.", "Tall. So we get\n</think>\n\n$$\n\\boxed{5}\n$$\nDone."),
        ("Tall.\nVery.\nIt is 5.", "Tall.\nVery.\n</think>\n\nIt is 5."),
    ],
)
def test_a_thinking_model_learns_within_the_span_that_its_prompt_opens(thinker, response, learnt):
    found = laid_out(thinker.family, response=response, looks=())
    assert supervised_text(thinker.family, found) == [f"{learnt}<|im_end|>"]


def test_a_thinking_models_looks_and_captions_stay_inside_the_span(thinker):
    _, caption, last = supervised_text(thinker.family, laid_out(thinker.family))
    assert caption.startswith("\nA chart of fruit. Wait")
    assert last == "\n</think>\n\nThe answer is 5.<|im_end|>"


def test_training_further_keeps_the_layout_that_was_learnt(folders, tmp_path):
    renderer = "place=move,pool=2,bridge=Look again."
    first = train(rows(tmp_path, 1), tmp_path / "first", model=str(folders["qwen2_vl"]), policy=renderer, epochs=1)
    assert (
        train(rows(tmp_path, 1), tmp_path / "next", model=str(tmp_path / "first"), epochs=1)["policy"]
        == first["policy"]
    )


def test_gradients_reach_the_connector_through_a_pooled_look_alone(model):
    _, after_the_move, _ = laid_out(model.family, "paper")
    assert [view.pool for view, _ in flatten(after_the_move.context, model.family).views] == [4]
    stock, total, _ = run_student(model.family, [after_the_move])
    total.backward()
    assert all(weight.grad.any() for weight in model.family.vision(stock).connector.parameters())


def test_a_bridge_of_the_datas_own_leads_to_ours_and_is_stripped_for_plain_training(qwen):
    response = "It is tall. Wait, let me double-check the image.\nIt is 5."
    own = {"response": response, "looks": (Revisit(response.index("\n"), bridge=""),)}
    assert supervised_text(qwen.family, laid_out(qwen.family, **own))[0].endswith(f"the image.\n{BRIDGE}")
    named = laid_out(qwen.family, "bridge=Wait, let me double-check the image.", **own)
    assert supervised_text(qwen.family, named)[0] == response.partition("\n")[0]
    assert supervised_text(qwen.family, laid_out(qwen.family, "none", **own)) == ["It is tall.\nIt is 5.<|im_end|>"]


def test_earlier_replies_are_learnt_too_in_one_sequence(qwen):
    history = (Turn("system", "Be brief."), Turn("user", "What is it?", 1), Turn("assistant", "A chart."))
    found = laid_out(qwen.family, history=history, looks=())
    assert len(found) == 1
    assert supervised_text(qwen.family, found) == ["A chart.<|im_end|>", f"{RESPONSE}<|im_end|>"]


def test_a_traces_text_stays_text_but_for_its_think_tags(qwen):
    tokenizer = qwen.family.chat.tokenizer
    (sequence,) = laid_out(qwen.family, response="<think>a<|im_end|><|image_pad|></think>b", looks=())
    reply = tokenizer.convert_ids_to_tokens(flatten(sequence.context, qwen.family).ids[sequence.targets[0]])
    assert [token for token in reply if len(token) > 6] == ["<think>", "</think>", "<|im_end|>"]


@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.parametrize("rows", [0, 1, 37])
def test_faster_linear_layers_give_the_same_output_and_add_up_the_same_gradients(rows, onednn, monkeypatch):
    monkeypatch.setattr("tvc.train.products._PREFERS_ONEDNN", onednn)
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(24, 50), torch.nn.Tanh(), torch.nn.Linear(50, 7, bias=False))
    inputs = torch.randn(2, rows, 24, requires_grad=True)

    def results():
        layers.zero_grad()
        inputs.grad = None
        for scale in (1, 2):
            (outputs := layers(scale * inputs)).square().sum().backward()
        return outputs, inputs.grad, *(weight.grad for weight in layers.parameters())

    expected = results()
    speed_up_linears(layers)
    torch.testing.assert_close(results(), expected, rtol=1e-4, atol=1e-5)


def test_the_chunked_loss_equals_the_plain_one(monkeypatch):
    monkeypatch.setitem(chunked._LOGITS_AT_ONCE, "cpu", 7 * 300)
    states, head = torch.randn(50, 8, requires_grad=True), torch.randn(300, 8, requires_grad=True)
    targets = torch.randint(300, (50,))
    plain = torch.nn.functional.cross_entropy(states @ head.T, targets, reduction="none")
    total, each = chunked.token_losses(states, head, targets)
    torch.testing.assert_close(each, plain)
    gradients = (torch.autograd.grad(0.3 * loss, (states, head)) for loss in (total, plain.sum()))
    torch.testing.assert_close(*gradients)


def test_one_large_pass_and_many_small_give_equal_gradients(folders, tmp_path, monkeypatch):
    gradients, step = [], torch.optim.AdamW.step

    def spy(optimizer):
        gradients.append(torch.cat([weight.grad.flatten() for weight in optimizer.param_groups[0]["params"]]))
        step(optimizer)

    monkeypatch.setattr(torch.optim.AdamW, "step", spy)
    for tokens in (1, 10_000):  # six examples of unequal lengths: a batch of four, and a short one
        settings = {"pass_tokens": tokens, "batch_size": 4, "epochs": 1, "learning_rate": 1e-9}
        train(rows(tmp_path, 6), tmp_path / str(tokens), model=str(folders["qwen2_vl"]), **settings)
    assert len(gradients) == 4
    torch.testing.assert_close(gradients[:2], gradients[2:], atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("rank", [0, 4])
@pytest.mark.families
def test_the_saved_folder_is_the_trained_model(folder, tmp_path, monkeypatch, rank):
    learners, step = [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda self, *given: learners.append(self) or step(self, *given))
    settings = {"model": str(folder), "lora_rank": rank, "policy": "place=move,pool=2", "max_image_tokens": 36}
    summary = train(rows(tmp_path, 3), tmp_path / "out", epochs=4, learning_rate=3e-3, **settings)
    assert summary["steps"] == 4
    assert summary["last_loss"] < summary["first_loss"]

    trained = tvc.load(tmp_path / "out", device="cpu")
    assert str(trained.auto) == str(tvc.parse_policy("when=bridge,place=move,pool=2"))
    assert trained.settle({}).max_image_tokens == 36
    family, found = trained.family, laid_out(trained.family)
    stock, _, reloaded = run_student(family, found)
    _, in_training = learners[0].trainable(packed(family, stock, found))
    torch.testing.assert_close(reloaded, in_training, atol=1e-3, rtol=0)

    before, after = Oracle(folder), Oracle(tmp_path / "out")
    assert after.template == before.template
    assert torch.equal(*(each.inputs(QUESTION, [noise_image(0)])["input_ids"] for each in (before, after)))
    for part, learns in (("encoder", False), ("connector", True)):
        old, new = (getattr(family.vision(each.model), part).parameters() for each in (before, after))
        assert all(torch.equal(a, b) != learns for a, b in zip(old, new, strict=True))


def test_the_adapter_alone_gives_the_merged_model(folders, tmp_path):
    from peft import PeftModel

    train(rows(tmp_path, 2), tmp_path / "out", model=str(folders["qwen2_vl"]), lora_rank=2, learning_rate=1e-2)
    base, merged = Oracle(folders["qwen2_vl"]), Oracle(tmp_path / "out")
    inputs = base.inputs(QUESTION, [noise_image(0)])
    adapted = PeftModel.from_pretrained(base.model, tmp_path / "out" / "adapter")
    torch.testing.assert_close(adapted(**inputs).logits, merged.model(**inputs).logits, atol=2e-4, rtol=0)


def test_a_trained_model_writes_the_bridge_and_gets_its_look(folders, tmp_path):
    settings = {"model": str(folders["qwen2_vl"]), "learning_rate": 1e-2, "max_steps": 60, "batch_size": 1}
    train(rows(tmp_path, 1), tmp_path / "out", **settings)
    trace = tvc.load(tmp_path / "out", device="cpu").ask(noise_image(0), QUESTION)
    assert trace.text == RESPONSE.replace("tall.", f"tall.\n{BRIDGE}\nA chart.")
    assert [(look.trigger, look.place, look.pool) for look in trace.looks] == [("bridge", "append", 4)]


def test_small_updates_add_up_in_half_precision(tmp_path, monkeypatch):
    (tmp_path / "base").mkdir()
    base, moved = save_idefics3(tmp_path / "base", torch.bfloat16), {}
    learners, step = [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda self, *given: learners.append(self) or step(self, *given))
    start = Oracle(base).model.get_decoder().layers[0].mlp.up_proj.weight
    for dtype in ("float32", "bfloat16"):
        settings = {"dtype": dtype, "learning_rate": 6e-6, "max_steps": 100, "max_image_tokens": 36}
        train(rows(tmp_path, 1), tmp_path / dtype, model=str(base), **settings)
        moved[dtype] = (learners[-1].trainable.decoder.layers[0].mlp.up_proj.weight - start).detach().flatten()
        assert hf.AutoModelForImageTextToText.from_pretrained(tmp_path / dtype).dtype == getattr(torch, dtype)
    assert moved["bfloat16"].norm() == pytest.approx(moved["float32"].norm().item(), rel=0.03)
    assert torch.cosine_similarity(*moved.values(), dim=0) > 0.9


@pytest.mark.families
def test_a_half_precision_checkpoint_trains_as_its_widened_copy_does(folder, tmp_path):
    losses = []
    for dtype in (torch.bfloat16, torch.float32):
        shutil.copytree(folder, copy := tmp_path / f"base {dtype}")
        weights = {name: weight.bfloat16().to(dtype) for name, weight in weights_of(folder).items()}
        save_file(weights, copy / "model.safetensors")
        config = (copy / "config.json").read_text().replace("float32", str(dtype).removeprefix("torch."))
        (copy / "config.json").write_text(config)
        losses.append(train(rows(tmp_path, 1), tmp_path / str(dtype), model=str(copy), epochs=2)["last_loss"])
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


@pytest.mark.parametrize(("cache_gb", "passes"), [(None, 3), (0, 9)])
def test_the_encoder_runs_once_an_image_and_its_cache_changes_nothing(folders, tmp_path, monkeypatch, cache_gb, passes):
    family = type(tvc.load(folders["idefics3"], device="cpu").family)
    settings = {"model": str(folders["idefics3"]), "batch_size": 1, "feature_cache": "off"}
    train(rows(tmp_path, 3), tmp_path / "first", **settings)
    calls, preprocess = [], family.preprocess
    monkeypatch.setattr(family, "preprocess", lambda *given: calls.append(1) or preprocess(*given))
    train(rows(tmp_path, 3), tmp_path / "second", cache_gb=cache_gb, **settings)
    assert len(calls) == passes
    torch.testing.assert_close(weights_of(tmp_path / "first"), weights_of(tmp_path / "second"), atol=0, rtol=0)


def test_validation_is_on_unseen_images_and_is_logged(folders, tmp_path):
    many = rows(tmp_path, 200, images=100)
    settings = {"model": str(folders["idefics3"]), "max_steps": 2, "learning_rate": 1e-2, "tracker": "tensorboard"}
    summary = train(many, tmp_path / "out", **settings)
    assert (summary["examples"], summary["validation_examples"]) == (196, 4)
    log = [json.loads(line) for line in (tmp_path / "out" / "log.jsonl").read_text().splitlines()]
    assert log[0]["validation_loss"] > log[-1]["validation_loss"] == summary["validation_loss"]
    assert (tmp_path / "out" / "loss.png").stat().st_size

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(tmp_path / "out" / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx([summary["first_loss"], summary["last_loss"]])


@given(st.lists(st.lists(st.integers(1, 900), min_size=1, max_size=3), min_size=1), st.integers(1, 5))
def test_every_passage_is_dealt_once_and_all_processes_keep_in_step(lengths, processes):
    samples = [tuple(Entry(100 * i + j, tokens, 1) for j, tokens in enumerate(own)) for i, own in enumerate(lengths)]
    hands = deal(samples, processes, 512)
    passes = [packed for hand in hands for packed in hand]
    assert sorted(entry for packed in passes for entry in packed) == sorted(sum(samples, ()))
    assert len({len(hand) for hand in hands}) == 1
    assert all(len(packed) < 2 or sum(entry.tokens for entry in packed) <= 512 for packed in passes)


def test_each_epoch_takes_every_example_in_a_new_order():
    upcoming = batches(range(10), 4, seed=0)
    first, second = ([sample for _ in range(3) for sample in next(upcoming)] for _ in range(2))
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second


def test_a_question_that_already_holds_the_prompt_is_not_given_it_twice(qwen):
    worded, options = example(question=word(QUESTION, "reason").message), tvc.Options(prompt="reason")
    first, second = (
        sequences(qwen.family, each, (), options, TrainOptions().look_policy) for each in (worded, example())
    )
    assert first == second


@pytest.mark.parametrize(("tokens", "heads", "kv_heads", "head_dim"), [(1, 2, 2, 16), (48, 3, 1, 16), (211, 6, 2, 48)])
def test_the_attention_kernel_gives_torchs_output_and_gradients(tokens, heads, kv_heads, head_dim):
    torch.manual_seed(0)
    inputs = [torch.randn(count, tokens, head_dim, requires_grad=True) for count in (heads, kv_heads, kv_heads)]
    stock = torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True, scale=0.3, enable_gqa=True)
    errors = torch.randn(tokens, heads, head_dim)
    outputs = (attend_causally(*inputs, 0.3), stock.transpose(0, 1))
    results = ([output, *torch.autograd.grad(output, inputs, errors)] for output in outputs)
    torch.testing.assert_close(*results, rtol=1e-4, atol=2e-5)
