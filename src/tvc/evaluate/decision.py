"""One recommendation from a comparison. Picking the best of many must not flatter it."""

import math
from typing import Any

from scipy import stats

from tvc.core.storage import Record
from tvc.grading.statistics import LEVEL
from tvc.runs.commands import command_line

_AS_GOOD_POINTS, _MUCH_CHEAPER = 3, 0.5
_POWER = 0.8
_FEWEST_TO_PLAN_FROM = 20  # problems; below that, their spread is itself a guess


def recommend(summaries: list[Record], model: str, flags: dict[str, Any]) -> Record | None:
    """The `policy` to use, why in `text`, and the `command` that serves it."""
    first, rivals = summaries[0], [each for each in summaries[1:] if each["difference"]]
    rivals = [each for each in rivals if _more_invented(each)[0] <= 0]  # naming everything would score best
    if not rivals or first["score"] is None:
        return None
    # Every interval is widened for the number of policies that were tried.
    critical = stats.norm.ppf(1 - LEVEL / 2 / (len(summaries) - 1))

    def error(each: Record) -> float:
        return (each["difference"]["ci"][1] - each["difference"]["ci"][0]) / 2 / 1.96

    def at_least(each: Record) -> float:
        return each["difference"]["value"] - critical * error(each)

    def more_needed(each: Record, points: float) -> int:
        needed = math.ceil(each["n"] * ((critical + stats.norm.ppf(_POWER)) * error(each) / points) ** 2)
        return int(float(f"{max(needed - each['n'], each['n'] // 2):.2g}"))  # it is a rough estimate

    def cost(each: Record) -> str:
        known = each["image_tokens"] is not None and first["image_tokens"] is not None
        return (
            f", for {each['image_tokens']:,.0f} image tokens a reply in place of {first['image_tokens']:,.0f}"
            if known
            else ""
        )

    better = [each for each in rivals if each["difference"]["significant"] and each["difference"]["value"] > 0]
    cheap = [each for each in rivals if 0 < (each["image_tokens"] or 0) <= _MUCH_CHEAPER * (first["image_tokens"] or 0)]
    cheaper = [each for each in cheap if at_least(each) > -_AS_GOOD_POINTS]
    truer = [each for each in rivals if at_least(each) > -_AS_GOOD_POINTS and _more_invented(each)[1] < 0]
    chosen = max(better or cheaper or truer or [first], key=lambda each: at_least(each) if each is not first else 0)
    hopeful = max(rivals, key=lambda each: each["difference"]["value"])
    if better:
        text = f"Use {chosen['policy']}: it gains at least {max(0, at_least(chosen)):.1f} points{cost(chosen)}."
    elif cheaper:
        text = f"Use {chosen['policy']}: it loses at most {max(0, -at_least(chosen)):.1f} points{cost(chosen)}."
    elif truer:
        text = f"Use {chosen['policy']}: it invents fewer objects, and names about as many true ones."
    elif hopeful["n"] < _FEWEST_TO_PLAN_FROM:
        text = f"Keep {first['policy']} for now: {hopeful['n']} problems are too few to tell. Try 100 or more."
    elif (gain := hopeful["difference"]["value"]) > 0:
        text = (
            f"Keep {first['policy']} for now. If {hopeful['policy']} does gain {gain:.1f} points, "
            f"about {more_needed(hopeful, gain):,} more problems should show it."
        )
    elif tied := next((each for each in cheap if each["difference"]["value"] == 0), None):
        text = (
            f"Keep {first['policy']} for now. {tied['policy']} scored the same{cost(tied)}; "
            f"about {more_needed(tied, _AS_GOOD_POINTS):,} more problems should show "
            f"whether it loses under {_AS_GOOD_POINTS} points."
        )
    else:
        text = f"Keep {first['policy']}: no other policy scored higher."
    given = {"model": model, "policy": chosen["policy"]} | flags
    return {"policy": chosen["policy"], "text": text, "command": command_line(["serve"], given.items())}


def _more_invented(summary: Record) -> list[float]:
    """The interval of its difference in invented objects."""
    return (summary.get("invented_objects", {}).get("difference") or {"ci": [0, 0]})["ci"]
