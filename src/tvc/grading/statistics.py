"""Scores with 95% intervals, and paired differences with a test. Results are in percent.

Problems in one cluster (variants of one seed) are not independent, so every formula counts clusters.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

LEVEL = 0.05  # of every test
_SIGN_FLIPS = 20_000


class Estimate(NamedTuple):
    value: float
    ci: tuple[float, float]


class _Clusters(NamedTuple):
    sums: np.ndarray
    mean: float
    variance: float  # of the mean
    critical: float  # the 97.5% quantile that goes with it


def _cluster(values: Sequence[float], clusters: Sequence[Hashable]) -> _Clusters:
    numbers: dict[Hashable, int] = {}
    labels = [numbers.setdefault(cluster, len(numbers)) for cluster in clusters]
    sums, sizes, mean = np.bincount(labels, weights=values), np.bincount(labels), float(np.mean(values))
    variance = float(((sums - mean * sizes) ** 2).sum()) / len(values) ** 2
    if len(sums) == len(values):
        return _Clusters(sums, mean, variance, stats.norm.ppf(0.975))
    freedom = max(1, len(sums) - 1)
    return _Clusters(sums, mean, variance * len(sums) / freedom, stats.t.ppf(0.975, freedom))


def estimate_score(scores: Sequence[float], clusters: Sequence[Hashable]) -> Estimate:
    """Wilson's interval, at the number of independent problems that would give the observed variance."""
    sums, mean, variance, critical = _cluster(scores, clusters)
    effective = min(mean * (1 - mean) / variance, len(scores)) if variance > 1e-18 else len(sums)
    pull = critical**2 / effective
    centre, reach = mean + pull / 2, np.sqrt(pull * mean * (1 - mean) + pull**2 / 4)
    low, high = (float(np.clip((centre + sign * reach) / (1 + pull), 0, 1)) for sign in (-1, 1))
    return Estimate(100 * mean, (100 * min(low, mean), 100 * max(high, mean)))


def estimate_difference(differences: Sequence[float], clusters: Sequence[Hashable]) -> Estimate:
    """One imagined disagreement is added to the variance (after Agresti and Min), so it is never zero."""
    sums, mean, variance, critical = _cluster(differences, clusters)
    reach = float(critical * np.sqrt(variance + 1 / len(sums) ** 2))
    return Estimate(100 * mean, (100 * max(mean - reach, -1), 100 * min(mean + reach, 1)))


def estimate_mean(shares: Sequence[float], clusters: Sequence[Hashable]) -> Estimate | None:
    """Student's interval for a measured share. One cluster alone gives none."""
    sums, mean, variance, _ = _cluster(shares, clusters)
    if len(sums) < 2:
        return None
    unbiased = variance * len(sums) / (len(sums) - 1) if len(sums) == len(shares) else variance
    reach = float(stats.t.ppf(0.975, len(sums) - 1) * np.sqrt(unbiased))
    return Estimate(100 * mean, (100 * (mean - reach), 100 * (mean + reach)))


def paired_p_value(differences: Sequence[float], clusters: Sequence[Hashable]) -> float:
    """Two-sided, by flipping the sign of each cluster. On independent verdicts this is McNemar's exact test."""
    sums = _cluster(differences, clusters).sums.round(9)
    sizes, counts = np.unique(np.abs(sums[sums != 0]), return_counts=True)
    if len(sizes) <= 1:
        return float(stats.binomtest(int((sums > 0).sum()), int(counts[0])).pvalue) if len(sizes) else 1.0
    generator, totals = np.random.default_rng(0), np.zeros(_SIGN_FLIPS)
    for size, count in zip(sizes, counts, strict=True):
        totals += size * (2 * generator.binomial(count, 0.5, _SIGN_FLIPS) - count)
    return float(((np.abs(totals) >= abs(sums.sum()) - 1e-9).sum() + 1) / (_SIGN_FLIPS + 1))


def paired_difference(differences: Sequence[float], clusters: Sequence[Hashable]) -> dict[str, Any]:
    """As a report stores it."""
    value, ci = estimate_difference(differences, clusters)
    return {"value": value, "ci": list(ci), "p_value": paired_p_value(differences, clusters)}
