"""Token budgets for images, and text that must stay text."""

import pytest
from files import HOSTILE
from hypothesis import example, given, settings
from hypothesis import strategies as st
from oracle import noise_image
from PIL import Image

from tvc import Cue, InputError, Look, Options, Problem, Trace
from tvc.core.context import LookView, View
from tvc.core.images import Picture

texts = st.lists(st.sampled_from([*HOSTILE, "<", "image>", "{question}", "\ufdd0"]) | st.text(max_size=4)).map("".join)


def text_ids(context):
    return [token for segment in context if not isinstance(segment, View) for token in segment]


@given(texts, st.sampled_from(["move", "append", "turn"]), st.sampled_from([None, "describe", "<image>{question}"]))
@example(" ", "move", None)
def test_text_never_becomes_a_control_token(model, text, place, prompt):
    tokenizer = model.family.chat.tokenizer

    def laid_out(words):
        renderer = model.renderer(Problem(words, noise_image(0, (8, 8))), Options(system=words, prompt=prompt))
        look = Look(
            0, place, 2, "image", bridge=words + ".", trigger="answer", image_tokens=0, views=(LookView(0, pool=2),)
        )
        return text_ids(renderer.context(Trace((look, Cue(0, renderer.wording.answer_cue or "", "stop")))))

    def controls(ids):
        return [token for token in ids if token in tokenizer.added_tokens_decoder]

    assert controls(laid_out(text)) == controls(laid_out("harmless"))
    assert tokenizer.decode(laid_out(text)).count(text) >= 3


@given(st.integers(1, 9000), st.integers(1, 9000), st.integers(1, 400), st.integers(1, 5))
@pytest.mark.families("idefics3", "qwen2_vl", "internvl", "gemma3")
def test_any_image_keeps_a_token_a_side_within_any_budget(model, width, height, budget, pool):
    grid = model.family.grid(View(Picture("", (width, height), "", b""), budget, pool))
    assert min(grid.height, grid.width) >= 1
    assert grid.cells <= budget


@settings(max_examples=40)
@given(st.integers(2, 400), st.integers(2, 400))
@pytest.mark.families("idefics3", "qwen2_vl", "internvl", "gemma3")
def test_without_a_budget_the_prompt_is_the_processors(model, oracle, width, height):
    image = Image.new("RGB", (width, height))
    renderer = model.renderer(Problem("Why?", image), Options())
    ids = [
        token
        for part in renderer.prompt
        for token in (model.family.image_ids(part) if isinstance(part, View) else part)
    ]
    assert ids == oracle.inputs("Why?", [image])["input_ids"][0].tolist()


@pytest.mark.parametrize("size", [(31, 639), (1, 1), (5000, 3), (8000, 6000)])
@pytest.mark.families("idefics3", "qwen2_vl", "internvl")
def test_extreme_images_run_within_their_budget_before_and_after_pooling(model, size):
    image = Image.new("RGB", size, "red")
    looks = [
        model.ask(image, "Why?", policy=f"when=every:1,pool={pool}", max_image_tokens=20, max_new_tokens=50).looks[0]
        for pool in (1, 4)
    ]
    assert 1 <= looks[1].image_tokens <= looks[0].image_tokens <= 20


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (None, "Why {x}?"),
        ("reason", "Why {x}?\nPlease answer the question using a long-chain reasoning style and think step by step."),
        ("{question} Use \\boxed{}.", "Why {x}? Use \\boxed{}."),
    ],
)
def test_the_question_gains_only_what_was_asked_for(model, oracle, prompt, message):
    renderer = model.renderer(Problem("Why {x}?"), Options(prompt=prompt))
    assert text_ids(renderer.prompt) == oracle.ids(oracle.prompt(message, 0))


def test_a_bad_problem_is_named_before_any_other_runs(model):
    steps = model.engine.work.steps
    with pytest.raises(InputError, match=r"Problem 1: The prompt needs 3,0\d\d tokens but the context holds 2,048"):
        model.ask_many([(None, "Why?"), (None, "Q" * 3000)])
    assert model.engine.work.steps == steps


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temprature": 1}, "did you mean 'temperature'"),
        ({"temperature": float("nan")}, "from 0 to 100"),
        ({"max_new_tokens": 0}, "at least 1"),
        ({"prompt": "reasn"}, "did you mean 'reason'"),
        ({"samples": 4}, "add a temperature"),
        ({"system": "\udcff"}, "not valid Unicode"),
    ],
)
def test_bad_options_are_named(qwen, options, message):
    with pytest.raises(InputError, match=message):
        qwen.ask(None, "Why?", **options)
