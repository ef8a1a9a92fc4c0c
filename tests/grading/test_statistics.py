import numpy as np
import pytest
from scipy import stats

from tvc.grading.statistics import estimate_difference, estimate_score, paired_p_value


@pytest.mark.parametrize("right", [0, 1, 66, 200])
def test_independent_verdicts_get_wilsons_interval(right):
    expected = stats.binomtest(right, 200).proportion_ci(method="wilson")
    score, ci = estimate_score([1.0] * right + [0.0] * (200 - right), range(200))
    assert (score, *ci) == pytest.approx((right / 2, 100 * expected.low, 100 * expected.high), abs=1e-9)


def test_independent_verdicts_get_mcnemars_exact_test():
    differences = [1.0] * 9 + [-1.0] * 34 + [0.0] * 157
    assert paired_p_value(differences, range(200)) == pytest.approx(2 * stats.binom.cdf(9, 43, 0.5))


def test_no_disagreement_is_not_certainty():
    value, (low, high) = estimate_difference([0.0] * 20, range(20))
    assert low < value == 0 < high
    assert paired_p_value([0.0] * 20, range(20)) == 1


def test_ten_copies_of_a_problem_are_worth_no_more_than_one():
    differences = [1.0] * 6 + [-1.0] * 2 + [0.0] * 32
    copies, clusters = np.repeat(differences, 10), np.repeat(range(40), 10)
    assert paired_p_value(copies, clusters) == paired_p_value(differences, range(40))
    assert estimate_difference(copies, clusters).ci == pytest.approx(
        estimate_difference(differences, range(40)).ci, abs=1
    )


def test_clustered_intervals_cover_the_truth_and_the_test_keeps_its_level():
    generator, clusters, trials = np.random.default_rng(0), np.repeat(range(30), 10), 400
    covered_scores = covered_differences = false_alarms = 0
    for _ in range(trials):
        first, second = (generator.random(300) < generator.beta(0.5, 0.5, 30)[clusters] for _ in range(2))
        low, high = estimate_score(first * 1.0, clusters).ci
        covered_scores += low <= 50 <= high
        low, high = estimate_difference(first * 1.0 - second, clusters).ci
        covered_differences += low <= 0 <= high
        false_alarms += paired_p_value(first * 1.0 - second, clusters) < 0.05
    assert 0.92 < covered_scores / trials < 0.99
    assert 0.92 < covered_differences / trials < 0.99
    assert false_alarms / trials < 0.075
