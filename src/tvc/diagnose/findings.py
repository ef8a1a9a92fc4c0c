"""A diagnosis in plain words. A change is only called one when its interval leaves zero out."""

from tvc.core.storage import Record
from tvc.diagnose.curves import is_clear_loss

_MEASURES = {"attention": ("attention on the image", "{:.1%}"), "dependence": ("dependence on the image", "{:.2f}")}
# By how many of the two measures fall.
_VERDICTS = (
    "There is no clear sign of forgetting.",
    "The signs of forgetting are mixed.",
    "The model uses the image less as it writes.",
)


def findings(summaries: list[Record], cuts: int) -> list[str]:
    """The model on its own first, then what each policy's looks changed."""
    plain = next(summary for summary in summaries if summary["plain"])
    sentences = [_forgetting(plain), _removal(plain, cuts)] if plain["n"] else []
    sentences += [_looks(summary) for summary in summaries if summary["can_look"] and summary["attention"]]
    if plain["too_short"]:
        sentences.append(
            f"{plain['too_short']} of {plain['too_short'] + plain['n']} chains were too short to cut into {cuts} parts "
            "and are left out. Small models often answer in a word: try --prompt describe."
        )
    if plain["without_image"]:
        sentences.append(f"Problems without an image are left out: {plain['without_image']}.")
    return sentences


def next_step(summaries: list[Record], shrunk: float) -> Record | None:
    """What seems to be the trouble, and the `policies` to compare. `shrunk` is a share of the problems."""
    plain = next(summary for summary in summaries if summary["plain"])
    intervals = [plain[f"{name}_change_ci"] for name in _MEASURES] if plain["attention"] else []
    causes = {}
    if shrunk >= 0.5:
        causes["zoom"] = (
            f"In {shrunk:.0%} of the problems the picture is shown at under half its size, so the model may never "
            "have resolved what it is asked about."
        )
    if any(interval and interval[1] < 0 for interval in intervals):
        causes["contrast"] = "The model drifts from the picture as it writes, which contrast works against."
    return {"text": " ".join(causes.values()), "policies": ["none", *causes]} if causes else None


def _change(name: str, before: float, after: float, ci: list[float] | None) -> str:
    label, number = _MEASURES[name]
    if ci and ci[0] <= 0 <= ci[1]:
        return f"{label} shows no clear change ({number.format(before)} to {number.format(after)})"
    verb = "goes" if not ci else "rises" if after > before else "falls"
    return f"{label} {verb} from {number.format(before)} to {number.format(after)}"


def _forgetting(summary: Record) -> str:
    if not summary["attention"]:
        return "A server does not show attention or dependence, so only removal was measured."
    changes = [_change(name, summary[name][0], summary[name][-1], summary[f"{name}_change_ci"]) for name in _MEASURES]
    intervals = [summary[f"{name}_change_ci"] for name in _MEASURES]
    if None in intervals:
        lead = "One picture is too few to tell whether the model forgets."
    else:
        lead = _VERDICTS[sum(high < 0 for _, high in intervals)]
    return f"{lead} From the first tenth of the chain to the last, {' and '.join(changes)}."


def _removal(summary: Record, cuts: int) -> str:
    if not summary["removal"]:
        return "There are no gold answers, so accuracy was not measured."
    first, last = summary["removal"][0], summary["removal"][-1]
    scores = (
        f"The score is {summary['baseline']:.1f} with the image, {first['score']:.1f} without it, and "
        f"{last['score']:.1f} when it is taken away after {last['k']}/{cuts} of the chain"
    )
    if not is_clear_loss(first):
        if first["score"] < summary["baseline"]:
            return f"{scores}. That loss could be chance; it would take more pictures to tell."
        return f"{scores}. These problems do not show that the image helps at all."
    harmful = [point["k"] for point in summary["removal"] if is_clear_loss(point)]
    if harmful[-1] == last["k"]:
        return f"{scores}: the answer still needs the image late in the chain."
    return f"{scores}. From {harmful[-1] + 1}/{cuts} of the chain on, taking it away does no clear harm."


def _looks(summary: Record) -> str:
    if not summary["attention_at_looks"]:
        return f"{summary['policy']}: not tested, because no look happened in mid-chain."
    around = {name: summary[f"{name}_at_looks"] for name in _MEASURES}
    changes = [_change(name, each["before"], each["after"], each["change_ci"]) for name, each in around.items()]
    looked = f"{summary['policy']} looked back in {summary['looked']:.0%} of the chains."
    return f"{looked} Across a look, {' and '.join(changes)}."
