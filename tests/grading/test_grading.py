from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from tvc.core.answers import extract_answer
from tvc.grading import arithmetic, symbolic
from tvc.grading.key import AnswerKey
from tvc.grading.rules import grade

ANGLES = ("26°", "64°", "154°", "180°")


def verdict(gold, reply, finished=True, **key):
    return grade(reply, AnswerKey((gold,), **key), finished)


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("\\boxed{5}. No, wait: \\boxed{\\frac{7}{2}}", "\\frac{7}{2}"),
        ("\\boxed{\\{1, 2\\}} and an unfinished \\boxed{3", "\\{1, 2\\}"),
        ("\\boxed{5}. This answer is consistent with the figure.", "5"),
        ("\\boxed{5}. That was wrong.\nFinal answer: 6", "6"),
        ("The answer is 4. No. **The answer is:**\n\n**7.5 cm**. Hope this helps!", "7.5 cm"),
        ("<think>Maybe \\boxed{1}.</think> <answer> 2 </answer>", "2"),
        ("<think>The answer is 1, or", ""),
        ("所以答案是 12。", "12"),
    ],
)
def test_the_last_final_answer_wins(reply, answer):
    assert extract_answer(reply) == answer


@pytest.mark.parametrize(
    ("gold", "reply"),
    [
        ("28\\%", "28"),
        ("28", "28%"),
        ("0.6", "60%"),
        ("1,200", "$1200.00"),
        ("3,5", "3.5"),
        ("2000000", "2 million"),
        ("Area $=12 \\mathrm{~cm}^{2}$", "\\boxed{12 \\text{ square centimeters}}"),
        ("40海里", "40.0"),
        ("2√{3}cm", "\\boxed{\\sqrt{12}}"),
        ("37.7", "\\boxed{12\\pi}"),
        ("\\frac{1}{3}", "0.333"),
        ("1.5", "1 1/2"),
        ("y=\\frac{1}{x}", "\\boxed{xy=1}"),
        ("(a+b)^2", "\\boxed{a^2+2ab+b^2}"),
        ("2\\sin(x)\\cos(x)", "\\boxed{\\sin(2x)}"),
        ("2^{70}", "\\boxed{4^{35}}"),
        ("x^2+y^2=1", "\\boxed{x^2=1-y^2}"),
        ("y=2x+1", "\\boxed{2x-y+1=0}"),
        ("(2,1),(3,1)", "\\boxed{(3,1),(2,1)}"),
        ("(-\\infty,1]", "\\boxed{\\left(-\\infty, 1\\right]}"),
        ("7", "We add 3 and 4.\n\nTherefore, there are seven apples.\n\nI hope this helps!"),
        ("-2", "The slope is -2."),
        ("Tokyo", "The city is Tokyo."),
        ("dog", "It is a dog."),
        ("St. Louis", "St. Louis"),
        ("John F. Kennedy", "Answer: John F. Kennedy"),
        ("Thanksgiving", "Thanksgiving."),
        ("25-34", "25 - 34"),
        ("5", "The answer is 5. I hope this answer is helpful!"),
        ("5", "Answer: 5\nExplanation: The answer is derived from the 2019 bar."),
        ("5", "\\boxed{5}\n\nThe final answer is boxed above."),
        ("B", "The answer is B.\n\nWhy the other answers are wrong:\nA. too small"),
        ("12", "Answer:\nFirst, there are 7 red balls. Then 5 blue. Therefore, the total is 12."),
        ("2019", "The year with the highest sales is 2019, with a value of 45."),
        ("5", '{"answer": "5"}'),
        ("5", '{"answer": 5}'),
        ("5", "2 + 3 = 5\n#### 5"),
        ("5", "*5*"),
        ("yes", "Yes it is."),
        ("right", "The answer is right."),
        ("yes", "Yes, it is taller."),
        ("C", "C. 154°"),
        ("B", "The correct option is (B)."),
        ("12", "因此，三角形的面积是12。"),
        ("12", "所以面积为12平方厘米。"),
        ("B", "正确答案是B选项。"),
        ("30000", "答案是3万元"),
        ("32", "2⁵"),
        ("0.001", "10⁻³"),
        ("2.5", "2½"),
        ("0,125", "0.125"),
        ("24", "2 dozen"),
    ],
)
def test_right_answers_in_other_words(gold, reply):
    assert verdict(gold, reply).correct


@pytest.mark.parametrize(
    ("gold", "reply"),
    [
        ("3x+4y+14=0", "3x-y+13=0"),
        ("5 cm", "5 m"),
        ("5 cm^2", "5 cm^3"),
        ("2", "\\boxed{2a}"),
        ("10", "\\boxed{10\\sqrt{3}}"),
        ("x = 3", "y = 3"),
        ("0.5", "0.54"),
        ("3", "3.7"),
        ("12345678901234567", "12345678901234568"),
        ("2^{70}", "\\boxed{2^{70}+1}"),
        ("3", "The answer is 3 or 4."),
        ("3", "The answer is not 3."),
        ("3", "It is between 3 and 4."),
        ("3", "There are 3 bars. The total cannot be determined."),
        ("(1,2)", "\\boxed{(2,1)}"),
        ("[0,1)", "\\boxed{[0,1]}"),
        ("dog", "It is not a dog."),
        ("Sudan", "South Sudan"),
        ("25-34", "35-44"),
        ("2020-01-02", "2020-02-01"),
        ("1:15", "2:30"),
        ("USA", "AUS"),
        ("5% increase", "5% decrease"),
        ("3 pm", "3 am"),
        ("2", "There are two hundred apples."),
        ("5", "twenty-five"),
        ("5", "It is less than 5."),
        ("3", "\\boxed{x=2 \\text{ or } x=3}"),
        ("dog", "A cat or a dog."),
        ("no", "There is no doubt that it is."),
        ("A", "A triangle has three sides."),
        ("5", "所以x的值不是5。"),
        ("5", "答案是5或6"),
        ("25", "2⁵"),
        ("0,125", "125"),
        ("2000 kg", "2,000 lbs"),
        ("3 minutes", "3 hrs"),
        ("5", "5 hundred"),
    ],
)
def test_wrong_answers_and_hedges(gold, reply):
    assert not verdict(gold, reply).correct


@pytest.mark.parametrize("gold", ["C", "c", "154°"])
@pytest.mark.parametrize(
    ("reply", "correct"),
    [
        ("C. 154°", True),
        ("\\boxed{\\text{(C)}}", True),
        ("\\boxed{154}", True),
        ("So the angle is 154 degrees.", True),
        ("It is not (A). Therefore option C is the one.", True),
        ("C\n\nOption A is too small.", True),
        ("(C) Cannot be determined", True),
        ("I choose C.", True),
        ("(C) and (D)", False),
        ("The answer is B.", False),
        ("\\boxed{153}", False),
        ("The answer is B or C.", False),
        ("The answer is (C) or (D).", False),
        ("Option C is wrong.", False),
        ("Cannot be determined.", False),
    ],
)
def test_multiple_choice_is_never_settled_by_the_nearest_option(gold, reply, correct):
    assert verdict(gold, reply, choices=ANGLES).correct is correct


def test_options_are_found_inside_the_question():
    assert verdict("B", "No.", question="Is it long? choices: (A) Yes (B) No").correct


@pytest.mark.parametrize(
    ("reply", "extracted"),
    [("Oak is taller than Elm.", "A"), ("Oak isn't taller than Elm.", "B"), ("Elm is taller than Oak.", None)],
)
def test_a_reply_that_repeats_a_yes_or_no_question(reply, extracted):
    assert verdict("A", reply, question="Is Oak taller than Elm?", choices=("yes", "no")).extracted == extracted


@pytest.mark.parametrize("reply", ["", " \n", "<think>It is C"])
def test_an_empty_reply_is_unanswered(reply):
    result = verdict("C", reply, choices=ANGLES)
    assert (result.correct, result.extracted, result.status) == (False, None, "unanswered")


def test_the_last_number_of_a_reply_that_was_cut_off_is_no_answer():
    reply = "First we read the bars. The first bar is 7"
    assert verdict("7", reply).correct
    assert not verdict("7", reply, finished=False).correct


@pytest.mark.parametrize(
    ("gold", "reply", "key", "score"),
    [
        ("100", "104.9", {"metric": "relaxed"}, 1),
        ("100", "105.1", {"metric": "relaxed"}, 0),
        ("0", "0.0", {"metric": "relaxed"}, 1),
        ("2010", "2014", {"metric": "relaxed", "question": "In which year?"}, 1),
        ("2010", "2014", {"metric": "chart", "question": "In which year?"}, 0),
        ("2010", "2014", {"metric": "chart", "question": "How many were sold?"}, 1),
        ("50", "50%", {"metric": "chart"}, 1),
        ("invoice", "Invoise.", {"metric": "anls"}, 6 / 7),
        ("John F. Kennedy", "John F. Kennedi", {"metric": "anls"}, 14 / 15),
        ("invoice", "letter", {"metric": "anls"}, 0),
        ("0.50", "0.5", {"metric": "exact"}, 0),
        ("1.2", "1.24", {"precision": 1}, 1),
        ("6.2832", "6.283", {"tolerance": 0.001}, 1),
        ("6.2832", "6.28", {"tolerance": 0.001}, 0),
        ("\\sqrt{2}, 3", "\\boxed{3, 1.414}", {"tolerance": 0.001}, 1),
    ],
)
def test_metrics(gold, reply, key, score):
    assert verdict(gold, reply, **key).score == pytest.approx(score)


def test_verdicts_are_the_same_on_any_thread_and_a_huge_power_ends():
    cases = [("2", "\\boxed{\\sqrt{4}}"), ("2", "\\boxed{9^{9^{9^9}}}"), ("2", "\\boxed{\\sqrt[3]{8}}"), ("2", "2")]
    with ThreadPoolExecutor(4) as pool:
        assert [result.correct for result in pool.map(lambda case: verdict(*case), cases)] == [True, False, True, True]


def test_a_reply_is_never_run_as_code(tmp_path):
    for wrapper in ("{}", "\\text{{{}}}", "1+\\mathrm{{{}}}"):
        code = wrapper.format(f"open('{tmp_path}/ran','w')")
        assert not verdict("x+1", f"\\boxed{{{code}}}").correct
    assert not list(tmp_path.iterdir())


PIECES = [
    "\\boxed{",
    "}",
    "{",
    "$",
    "The answer is ",
    "(B)",
    "3",
    ".",
    ",",
    " ",
    "\n",
    "/0",
    "=",
    "%",
    "-",
    "e9",
    " or ",
]
PIECES += ["<think>", "</think>", "<answer>", "**", "\\frac", "cm", "²", "٣", "yes", "\\", "答案是"]
noise = st.lists(st.sampled_from(PIECES) | st.text(max_size=2), max_size=14).map("".join)


@given(noise, noise, st.sampled_from([(), ANGLES, ("yes", "no")]), st.sampled_from(["math", "relaxed", "anls"]))
def test_any_text_gets_a_verdict(gold, reply, choices, metric):
    assert 0 <= verdict(gold, reply, choices=choices, metric=metric).score <= 1


@given(noise, st.integers(-(10**6), 10**6), st.integers(1, 9))
def test_a_final_box_decides_whatever_came_before(before, number, offset):
    reply = f"{before.replace('<', '')} So \\boxed{{{number}}}"
    assert verdict(str(number), reply).correct
    assert not verdict(str(number + offset), reply).correct


expressions = st.recursive(
    st.sampled_from(["2", "3", "12", "0.5", "\\pi "]),
    lambda inner: st.tuples(
        st.sampled_from(
            ["\\frac{%s}{%s}", "%s+%s", "%s-%s", "%s\\sqrt{%s}", "(%s)^2\\times %s", "%s/%s", "%s\\cdot(%s)"]
        ),
        inner,
        inner,
    ).map(lambda parts: parts[0] % parts[1:]),
    max_leaves=5,
)


@given(expressions)
def test_the_fast_arithmetic_agrees_with_math_verify(latex):
    value = arithmetic.evaluate(latex)
    assume(value is not None)
    assert symbolic.compare(latex, "1").gold_numbers == [pytest.approx(value, abs=1e-9)]


@pytest.mark.parametrize(
    ("reply", "score"),
    [("Plums sold the most.", 1), ("The plums sold the most.", 1)]
    + [(f"{subject} sold the most.", 0) for subject in ("Pears", "Plums or pears", "Not plums", "Plums never")],
)
def test_a_sentence_may_answer_by_repeating_the_question(reply, score):
    assert grade(reply, AnswerKey(("Plums",), "Which fruit sold the most?")).score == score
