"""Sentence ends and endless loops."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tvc.core.loops import is_looping, text_loops
from tvc.core.sentences import ends_sentence


@pytest.mark.parametrize(
    "text",
    ["It is 3.¦ Then", "Is it?¦\nNo", 'He said "no."¦ So', "- red bar\n¦- blue", "很高。¦所以", "\\[ x = 1 \\]\n¦So"],
)
def test_sentence_ends(text):
    assert ends_sentence(*text.split("¦"))


@pytest.mark.parametrize(
    "text",
    [
        "It is 3.¦5",
        "Steps\n1.¦ Add",
        "a fruit, e.g.¦ figs",
        "They are:\n¦- a",
        "$$ x = 1.¦\n",
        "```\nx = 1\n¦y",
        "a,¦ b",
    ],
)
def test_places_that_only_look_like_sentence_ends(text):
    assert not ends_sentence(*text.split("¦"))


def stop_index(text):
    """One token a character: the hardest case for a table, whose rows are then longest."""
    ids = []
    for character in text:
        ids.append(ord(character))
        if is_looping(ids, lambda sequence: "".join(map(chr, sequence))):
            return len(ids)
    return None


@pytest.mark.parametrize(
    "table",
    [
        "".join(f"| {year} | 10% | stable |\n" for year in range(1990, 2020)),
        "| No data. | 0 | 0 | 0 |\n" * 30,
        "north,0,0,0.5,unknown\n" * 30,
        ("0 & " * 29 + "0 \\\\\n") * 30,
        "<tr><td>Same.</td></tr>\n" * 30,
    ],
)
def test_a_table_of_thirty_rows_is_not_a_loop(table):
    assert stop_index(table) is None


@given(st.text("abc .", max_size=200), st.text("abc .|\n", min_size=1, max_size=150))
def test_any_endless_repetition_is_stopped(opening, sequence):
    assert stop_index(opening + sequence * (4200 // len(sequence) + 1)) is not None


def test_a_repeated_paragraph_is_stopped_after_four_copies():
    paragraph = "".join(f"Bar {index} is tall. " for index in range(20))
    assert 4 * len(paragraph) <= stop_index(paragraph * 50) < 4 * len(paragraph) + 16


@pytest.mark.parametrize(
    ("item", "loops"),
    [
        (lambda n: f"{n}. **Compare them:** Apples are {('cheaper', 'heavier')[n % 2]} than pears.", True),
        (lambda n: f"Step {n}: look at the chart once more.", True),
        (lambda n: f"{n}. The total is now {n * n}.", False),
        (lambda n: f"{n}. The right option is {'ABCD'[n**3 // 7 % 4]}.", False),
    ],
)
def test_a_list_loops_if_only_its_numbers_change(item, loops):
    text = "\n".join(map(item, range(200)))
    assert is_looping(list(text[:4096]), "".join) == text_loops(text) == loops
