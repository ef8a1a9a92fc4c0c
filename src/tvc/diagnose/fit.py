"""The paper's claim that the loss from removal decays as A * exp(-rate * k), fitted only where the data bear it."""

from typing import Any

import numpy as np

_MIN_CUTS = 4
_MIN_R_SQUARED = 0.8
_RESAMPLES = 1000
_RATES = np.linspace(-1, 5, 1201)


def fit_decay(losses: np.ndarray, clusters: list[str], first_loss_is_clear: bool) -> dict[str, Any]:
    """`losses` is [problems, K]: each problem's score with the image, less its score after the cut at k."""
    if losses.shape[1] < _MIN_CUTS:
        return {"withheld": f"a curve needs at least {_MIN_CUTS} cuts"}
    if not first_loss_is_clear:
        return {"withheld": "removing the image from the start caused no clear loss"}
    _, labels = np.unique(clusters, return_inverse=True)
    sums = np.zeros((labels.max() + 1, losses.shape[1]))
    np.add.at(sums, labels, losses)
    curve = 100 * losses.mean(0)
    (amplitude,), (rate,), (residual,) = _least_squares(curve[None])
    spread = ((curve - curve.mean()) ** 2).sum()
    r_squared = float(1 - residual / spread) if spread else 0.0
    if r_squared < _MIN_R_SQUARED:
        return {"withheld": f"an exponential fits the losses poorly (R² = {r_squared:.2f})"}
    generator = np.random.default_rng(0)
    resampled = [sums[generator.integers(len(sums), size=len(sums))].sum(0) for _ in range(_RESAMPLES)]
    low, high = np.percentile(_least_squares(np.array(resampled))[1], [2.5, 97.5])
    if low <= 0:
        return {"withheld": "the data are also consistent with no decay at all"}
    return {"amplitude": float(amplitude), "rate": float(rate), "rate_ci": [low, high], "r_squared": r_squared}


def _least_squares(curves: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """(amplitudes, rates, residuals). Each rate has one best amplitude, so a grid of rates cannot fail to converge."""
    shapes = np.exp(-np.outer(_RATES, np.arange(curves.shape[1])))
    products, norms = curves @ shapes.T, (shapes**2).sum(1)
    best = (products**2 / norms).argmax(1)
    amplitudes = products[np.arange(len(curves)), best] / norms[best]
    return amplitudes, _RATES[best], ((curves - amplitudes[:, None] * shapes[best]) ** 2).sum(1)
