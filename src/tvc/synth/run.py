"""`synth`: problems, their images and their worked traces."""

import hashlib
from collections.abc import Iterator
from dataclasses import asdict
from itertools import accumulate, count, islice
from random import Random
from typing import Any, get_args

from tvc.core.checks import check_count
from tvc.core.errors import InputError
from tvc.core.progress import progress_bar
from tvc.core.storage import json_line, replacing
from tvc.data.examples import Example
from tvc.data.source import DataPath
from tvc.grading.key import AnswerKey
from tvc.runs.folder import RunFolder
from tvc.runs.resuming import StoredSettings
from tvc.synth.options import Split, SynthOptions
from tvc.synth.scenes import KINDS, Ledger, Scene, Step

MAX_PROBLEMS = 10_000_000


def synth(count: int, out: DataPath, plan: SynthOptions | None = None) -> dict[str, Any]:
    """Write `count` problems to the folder `out`. Images that are already there are not drawn again."""
    plan = StoredSettings(out, "synth").options(SynthOptions, plan)
    check_count("count", count, 1, MAX_PROBLEMS)
    fixed = asdict(plan) | {"join": plan.join or None}  # as in a folder that does not name it
    with RunFolder(out, "synth", fixed) as folder:
        if (drawn := sum(1 for _ in folder.work)) > count:
            raise InputError(f"{folder.path} holds {drawn:,} problems; give at least that --count, or a new folder.")
        (folder.path / "images").mkdir(exist_ok=True)
        images, previous = 0, ""
        with (
            replacing(folder.path / "problems.jsonl") as problems,
            replacing(folder.path / "traces.jsonl") as traces,
            progress_bar("Drawing", count) as bar,
        ):
            chosen = (each for each in enumerate(_problems(plan)) if plan.kind in (None, each[1][0].noun))
            for number, (scene, name, steps) in islice(chosen, count):
                if not (path := folder.path / "images" / f"{name}.png").exists():
                    with replacing(path, binary=True) as file:
                        scene.image().save(file, "PNG", compress_level=3)
                images, previous = images + (name != previous), name
                answer = str(_running(steps, plan.join)[-1])
                example = Example(
                    id=f"{plan.split}-{plan.seed}-{number}",
                    question=scene.question(steps, plan.join),
                    images=(path,),
                    response=_worked(scene, steps, plan.join),
                    key=AnswerKey((answer,)),
                    caption=scene.caption(),
                    verified=True,
                )
                record = example.to_record(folder.path)
                traces.write(json_line(record))
                asked = {name: record[name] for name in ("id", "question", "answer", "caption")}
                details = {"image": record["images"][0], "cluster": name, "kind": scene.noun, "steps": len(steps)}
                boxes = [step.box for step in steps if step.box]
                problems.write(json_line(asked | details | ({"boxes": boxes} if boxes else {})))
                bar.update()
    return {"problems": count, "images": images, "split": plan.split}


def _problems(plan: SynthOptions) -> Iterator[tuple[Scene, str, list[Step]]]:
    """(scene, its image's name, a question's steps), for ever."""
    kinds, splits = [Ledger] if plan.kind == Ledger.noun else list(KINDS.values()), get_args(Split)
    for number in count():
        chance = Random(f"{plan.seed} {plan.split} {number}")
        while True:
            scene = kinds[number % len(kinds)](chance)
            # The caption tells all that is drawn. Since it decides the split, no picture can be in two.
            name = hashlib.sha256(scene.caption().encode()).hexdigest()[:20]
            if splits[int(name, 16) % len(splits)] == plan.split:
                break
        questions: dict[str, list[Step]] = {}
        for _ in range(20 * plan.questions_per_image):
            if len(questions) < plan.questions_per_image:
                length = chance.randint(plan.min_steps, plan.steps) if plan.min_steps else plan.steps
                steps = scene.steps(chance, length)
                questions[scene.question(steps, plan.join)] = steps
        yield from ((scene, name, steps) for steps in questions.values())


def _running(steps: list[Step], join: bool) -> list[int]:
    if join:
        return list(accumulate((step.digit for step in steps), lambda number, digit: 10 * number + digit))
    return list(accumulate(step.sign * step.digit for step in steps))


def _worked(scene: Scene, steps: list[Step], join: bool) -> str:
    """With a reflection point half way, where `curate` will put its look."""
    totals, noun = _running(steps, join), "number" if join else "total"
    lines = [f"I will read the {scene.noun} one value at a time and keep a running {noun}."]
    for index, step in enumerate(steps):
        if 0 < index == len(steps) // 2:
            lines.append(f"Wait, the next values need a fresh reading of the {scene.noun}.")
        sign = "+" if step.sign > 0 else "-"
        sum_so_far = f"{totals[index - 1]} {sign} {step.digit} = " if index and not join else ""
        lines.append(f"{step.reading} {step.digit}. The {noun} is now {sum_so_far}{totals[index]}.")
    return "\n".join([*lines, f"The answer is {totals[-1]}."])
