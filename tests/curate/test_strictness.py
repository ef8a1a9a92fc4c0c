"""Training data holds what its author meant, no wrong answer, and no picture of a test set."""

from random import Random

import pytest
from files import jsonl, lines

from tvc import InputError
from tvc.curate import CurateOptions, Lengths, curate
from tvc.synth import synth
from tvc.synth.scenes import Chart
from tvc.train import train


@pytest.fixture
def curated(folders, tmp_path):
    def curated(rows, out="out", **plan):
        settings = {"model": str(folders["qwen2_vl"]), "lengths": Lengths(min_tokens=1), "plan": CurateOptions(**plan)}
        return curate(rows, tmp_path / out, **settings), lines(tmp_path / out / "traces.jsonl")

    return curated


def row(answer, said, **more):
    return {"question": "Which?", "answer": answer, "response": f"I look. The answer is {said}."} | more


def test_only_answers_that_are_seen_to_be_right_are_kept(curated):
    summary, _ = curated([row("Oslo", "Rome"), row("2015", "1990", benchmark="chartqa"), row("Oslo", "Oslo")])
    assert (summary["kept"], summary["dropped"]) == (1, {"undecided": 1, "wrong_answer": 1})


def test_its_own_output_is_curated_unchanged(curated, tmp_path):
    _, first = curated([row("3.14", "3.1", tolerance=0.1), row("0.5", "0.5004", benchmark="dynamath")])
    assert (len(first), curated(tmp_path / "out", "again")[1]) == (2, first)


def test_other_data_of_the_same_name_and_a_lower_count_replace_nothing(curated, tmp_path):
    curated([row("1", "1")])
    with pytest.raises(InputError, match="name a new folder"):
        curated([row("2", "2")])
    synth(3, tmp_path / "drawn")
    with pytest.raises(InputError, match="holds 3 problems"):
        synth(2, tmp_path / "drawn")


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning", "thinking"])
def test_reasoning_in_a_message_is_the_chain(curated, field):
    messages = [{"role": "user", "content": "Why?"}, {"role": "assistant", field: "I count.", "content": "Two."}]
    assert curated([{"messages": messages}])[1][0]["response"] == "<think>\nI count.\n</think>\n\nTwo."


@pytest.mark.parametrize("mark", [{"loss": False}, {"weight": 0}])
def test_a_turn_without_loss_is_not_learnt(curated, folders, tmp_path, mark):
    def first_loss(name, wrong, marked):
        turns = [("user", "Why?", {}), ("assistant", wrong, marked), ("user", "Again.", {}), ("assistant", "Two.", {})]
        curated([{"messages": [{"role": role, "content": text} | more for role, text, more in turns]}], name)
        return train(tmp_path / name, tmp_path / f"{name}-model", model=str(folders["qwen2_vl"]), max_steps=1)[
            "first_loss"
        ]

    assert first_loss("masked", "Nine.", mark) != first_loss("learnt", "Nine.", {})
    assert lines(tmp_path / "masked/traces.jsonl")[0]["history"][1]["learnt"] is False


def test_a_rescaled_or_recompressed_picture_is_excluded_and_one_of_the_same_style_is_not(curated, tmp_path):
    chart = Chart(Random(0))
    chart.image().save(tmp_path / "test.png")
    chart.image().save(tmp_path / "again.jpg", quality=60)
    chart.image().resize((333, 333)).save(tmp_path / "small.png")
    bar = next(iter(chart.bars))
    chart.bars[bar] = chart.bars[bar] % 9 + 1
    chart.image().save(tmp_path / "sibling.png")
    (tmp_path / "test.jsonl").write_text(jsonl([{"question": "Why?", "image": "test.png"}]))
    rows = [row("1", "1", id=name, image=str(tmp_path / name)) for name in ("again.jpg", "small.png", "sibling.png")]
    assert [each["id"] for each in curated(rows, exclude=(str(tmp_path / "test.jsonl"),))[1]] == ["sibling.png"]


def test_a_training_is_not_resumed_with_another_validation(folders, tmp_path):
    settings = {"model": str(folders["qwen2_vl"]), "max_steps": 1}
    train([row("1", "1")], tmp_path / "out", **settings)
    with pytest.raises(InputError, match="another --validation"):
        train([row("1", "1")], tmp_path / "out", validation="none", **settings)
