"""A comparison in words, a sentence an arm."""

from typing import Any


def findings(summaries: list[dict[str, Any]]) -> list[str]:
    first, sentences = summaries[0]["policy"], []
    for summary in summaries:
        name, difference = summary["policy"], summary["difference"]
        if summary.get("shrunk_for_pooling"):
            sentences.append(
                f"{name}: a server cannot pool, so its looks showed a smaller image. That is not the paper's method."
            )
        if summary["ungraded"]:
            sentences.append(f"{name}: incomplete, with {summary['ungraded']} responses that the judge did not grade.")
        elif not summary["tested"]:
            sentences.append(f"{name}: not tested, because no look happened.")
        elif difference:
            direction = "better" if difference["value"] > 0 else "worse"
            verdict = f"{direction} than {first}" if difference["significant"] else f"no clear difference from {first}"
            low, high = difference["ci"]
            if not difference["significant"] and low * high > 0 and len(summaries) > 2:
                verdict += f", allowing for {len(summaries) - 1} comparisons"
            sentences.append(
                f"{name}: {verdict} ({difference['value']:+.1f} points, 95% interval {low:+.1f} to {high:+.1f})."
            )
            sentences += [
                "{}: {:+.2f} {} a description (95% interval {:+.2f} to {:+.2f}).".format(
                    name, change["value"], kind.replace("_", " "), *change["ci"]
                )
                for kind in ("true_objects", "invented_objects")
                if (change := summary.get(kind, {}).get("difference"))
            ]
    return sentences
