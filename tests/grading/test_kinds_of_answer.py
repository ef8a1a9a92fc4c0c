"""Answers in parts, in tags, as ranges, money, dates and identifiers. None is undecided: a judge may see it."""

import pytest

from tvc.grading.key import AnswerKey
from tvc.grading.rules import grade


@pytest.mark.parametrize(
    ("gold", "reply", "expected"),
    [
        ("3, 8", r"So $x=\boxed{8}$ and $x=\boxed{3}$.", True),
        ("8", r"The roots are \(\boxed{3}\), \(\boxed{8}\).", False),
        ("8", r"First \boxed{3}. That was a slip: \boxed{8}.", True),
        ("8", r"\boxed{8}, or rather, the answer is $\boxed{", False),
        ("8", r"\boxed{8}. No. Final answer: \boxed{}.", False),
        ("Oslo", "<REASONING>Rome has 3 and Oslo 9.</REASONING>\n<CONCLUSION>\nOslo\n</CONCLUSION>", True),
        ("3", "<reasoning>Rome has 3 and Oslo 9.</reasoning><conclusion>9</conclusion>", False),
        (r"t \geq -2", r"\boxed{[-2, +\infty)}", True),
        (r"(0, \frac{1}{2}]", r"\boxed{0 < y \leq 0.5}", True),
        ("(0, 3]", r"\boxed{0 \le y \le 3}", False),
        ("x > 3", r"\boxed{(4, \infty)}", False),
        ("1240.50", "The total is EUR1,240.50.", True),
        ("1240.50", "1.240,50", True),
        ("12.60", "It is 12,60.", True),
        ("RM 9.00", "9 MYR", True),
        ("$9.00", "EUR 9.00", False),
        ("23/04/2019", "It is dated April 23rd, 2019.", True),
        ("23/04/2019", "2019-04-24", False),
        ("43578", "It is dated April 23rd, 2019.", True),
        ("43578", "2019-04-24", False),
        ("43578", "43,578", True),
        ("03/04/19", "3.4.2019", True),
        ("03/04/19", "4 March 2019", None),
        ("000451", "451", False),
        ("000451", "The invoice number is #000451.", True),
        ("INV-20441", "inv 20441", True),
        ("ACME (M) SDN BHD", "ACME M SDN. BHD.", True),
    ],
)
def test_an_answer_is_compared_as_what_it_is(gold, reply, expected):
    verdict = grade(reply, AnswerKey((gold,)))
    assert (None if verdict.status == "undecided" else verdict.correct) is expected


def test_an_objects_own_name_and_its_plural_count_before_any_synonym():
    key = AnswerKey(
        (), metric="objects", objects=("man", "table", "puppy", "shelf"), other_objects=("person", "dining table")
    )
    assert grade("A man at a table, with puppies on shelves.", key).extracted == "man, puppy, shelf, table"
