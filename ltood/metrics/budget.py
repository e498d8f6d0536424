"""A threshold from an error budget: at most so many of the accepted known images may be wrongly classified.

This is Learn then Test (Angelopoulos et al., 2021) with binomial bounds. Thresholds are tried from strict to loose, in
an order that the errors do not decide, until one cannot be vouched for. So trying many costs no confidence.
"""

import numpy as np

from ltood.errors import InputError, require

CONFIDENCE = 90  # percent
_RISK = (1 - CONFIDENCE / 100) / 2  # of each of the two walks


def threshold_for_error(
    scores: np.ndarray, labels: np.ndarray, is_wrong: np.ndarray, max_error: float, loosest: float
) -> float:
    """Return the loosest threshold, up to `loosest`, that held-out images show to keep the budget; or refuse.

    The budget must hold both for classes in the held-out images' proportions and for equally common ones.

    >>> scores = np.arange(400.0)
    >>> threshold_for_error(scores, np.zeros(400, int), scores >= 300, max_error=2, loosest=379)
    300.0
    """
    require(0 < max_error < 100, f"max_error is a percentage of the accepted known images, such as 2, not {max_error}")
    candidates, bounds, least = _bounds(scores, labels, is_wrong, loosest)
    if (place := _loosest(bounds, least, max_error / 100)) is not None:
        return float(candidates[place])
    budgets = (budget for budget in range(int(max_error) + 1, 51) if _loosest(bounds, least, budget / 100) is not None)
    remedy = (
        f"The least that they can promise is {best}%" if (best := next(budgets, None)) else "Nor can they any other"
    )
    raise InputError(
        f"The run's {len(scores):,} held-out images cannot promise, with {CONFIDENCE}% confidence, that at most "
        f"{max_error:g}% of the accepted images are wrong. {remedy}. More images of the rarest classes help most."
    )


def _bounds(
    scores: np.ndarray, labels: np.ndarray, is_wrong: np.ndarray, loosest: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the thresholds to try, an upper bound on each one's error, and that bound had no image been wrong."""
    from scipy.stats import beta

    order = np.argsort(scores)
    candidates = np.unique(scores[scores <= loosest])
    last = np.searchsorted(scores[order], candidates, "right") - 1
    bounds, least = np.zeros((2, len(candidates)))
    for weights in (np.ones(len(scores)), 1 / np.bincount(labels)[labels]):
        total, squares, wrong = (np.cumsum(part[order])[last] for part in (weights, weights**2, weights * is_wrong))
        count = total**2 / squares  # Kish's: as many equal images would give as steady a rate
        errors = count * wrong / total
        bounds = np.maximum(bounds, beta.isf(_RISK, errors + 1, (count - errors).clip(min=1e-9)))  # Clopper-Pearson
        least = np.maximum(least, 1 - _RISK ** (1 / count))
    return candidates, bounds, least


def _loosest(bounds: np.ndarray, least: np.ndarray, budget: float) -> int | None:
    """Return the place of the loosest threshold that either walk reaches.

    One starts where there are first enough images, and one halfway from there, since a single error can end the first.
    """
    enough = np.flatnonzero(least <= budget)
    reached = []
    for walk in (enough, enough[len(enough) // 2 :]):
        reached += walk[np.logical_and.accumulate(bounds[walk] <= budget)][-1:].tolist()
    return max(reached, default=None)
