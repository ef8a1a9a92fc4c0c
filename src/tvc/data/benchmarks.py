"""Each benchmark's columns, prompt and metric. A new benchmark is one more entry."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from tvc.core.errors import unknown
from tvc.data.rows import Row
from tvc.grading.key import Metric

_SHORT = "Answer the question using a single word or phrase."
_BOXED = "Put your final answer in \\boxed{}."
_LETTER = "End your reply with the letter of the right option."


class Hub(NamedTuple):
    repository: str
    config: str | None
    splits: tuple[str, ...]


def _never(row: Row) -> bool:
    return False


def _has(*columns: str) -> Callable[[Row], bool]:
    return lambda row: all(column in row.cells for column in columns)


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    name: str
    hub: Hub | None = None
    signs: tuple[Callable[[Row], bool], ...] = ()  # any one makes it certain that a row is of this benchmark
    question: tuple[str, ...] = ("question", "query", "problem", "prompt")
    ready_prompt: str = ""  # a column with the benchmark's own whole prompt
    preamble: tuple[str, ...] = ("hint",)  # columns whose text stands before the question
    instruction: str = ""
    choice_instruction: str = _LETTER
    metric: Metric = "math"
    precision: int | None = None
    tolerance: float | None = None
    gold_is_option_text: bool = False  # even where an option reads "A"
    worst_case: bool = False  # a seed counts only if all its variants are right
    skips: Callable[[Row], bool] = _never

    def variant(self, row: Row) -> str:
        """On the hub, a DynaMath row's variant is only in the name of its split."""
        numbered = re.search(r"variant(\d+)", row.source.name)
        return row.text("variant") or (numbered[1] if numbered else "")


CUSTOM = Benchmark(name="custom")
BENCHMARKS = {
    benchmark.name: benchmark
    for benchmark in (
        Benchmark(
            name="mathvista",
            hub=Hub("AI4Math/MathVista", None, ("testmini",)),
            signs=(_has("pid", "question_type", "answer_type"), _has("answer_option", "question_type", "answer_type")),
            ready_prompt="query",
            gold_is_option_text=True,
        ),
        Benchmark(
            name="mathvision",
            hub=Hub("MathLLMs/MathVision", None, ("test",)),
            signs=(_has("options", "solution", "level", "subject"), _has("options", "decoded_image", "level")),
            instruction=f"Solve the problem step by step. {_BOXED}",
            choice_instruction="Solve the problem step by step. Put the letter of the right option in \\boxed{}.",
            precision=2,
        ),
        Benchmark(
            name="mathverse",
            hub=Hub("AI4Math/MathVerse", "testmini", ("testmini",)),
            signs=(_has("problem_version"),),
            question=("question_for_eval", "question"),
            ready_prompt="query_cot",
            skips=lambda row: row.text("problem_version").lower() not in ("vision only", ""),
        ),
        Benchmark(
            name="dynamath",
            hub=Hub("DynaMath/DynaMath_Sample", None, tuple(f"sample_variant{number}" for number in range(1, 11))),
            signs=(
                _has("variant", "answer_type", "subject"),
                _has("qid", "varid"),
                _has("ground_truth", "answer_type", "subject", "decoded_image"),
            ),
            instruction=f"Give a number to three decimal places, or an option by its letter. {_BOXED}",
            tolerance=0.001,
            worst_case=True,
        ),
        Benchmark(
            name="olympiadbench",
            hub=Hub("Hothan/OlympiadBench", "OE_MM_maths_en_COMP", ("train",)),
            signs=(_has("final_answer", "is_multiple_answer"),),
            instruction=f"Solve the problem. {_BOXED} Separate several answers by commas, and leave units out.",
            preamble=("context",),
            tolerance=1e-8,
            skips=lambda row: "proof" in row.text("question_type").lower(),
        ),
        Benchmark(
            name="chartqa",
            hub=Hub("lmms-lab-encoder/ChartQA", None, ("test",)),
            signs=(
                _has("imgname", "query", "label"),
                lambda row: row.cells.get("type") in ("human_test", "augmented_test"),
            ),
            instruction=_SHORT,
            metric="relaxed",
        ),
        Benchmark(
            name="docvqa",
            hub=Hub("lmms-lab-encoder/DocVQA", "DocVQA", ("validation",)),
            signs=(_has("questionid", "answers"),),
            instruction=_SHORT,
            metric="anls",
        ),
        CUSTOM,
    )
}


def benchmark_named(name: str) -> Benchmark:
    if name.lower() not in BENCHMARKS:
        raise unknown("benchmark", name, BENCHMARKS)
    return BENCHMARKS[name.lower()]


def infer_benchmark(row: Row) -> Benchmark:
    return next((each for each in BENCHMARKS.values() if any(sign(row) for sign in each.signs)), CUSTOM)
