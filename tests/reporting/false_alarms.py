"""How often the comparison with a baseline finds a difference, in simulated studies.

    python -m tests.reporting.false_alarms

An image has a difficulty that all models share, one that each method's seeds share, and noise of each model's own.
Each seed also shifts its model's quality. With no gain, every method has the baseline's expected AUROC.
"""

import numpy as np
from scipy.stats import norm

from ltood.metrics import bootstrap, metrics
from ltood.metrics.thresholds import Scores

IMAGES = 300


def finds_a_difference(rng, seeds, baseline_seeds, methods, deviations, gain=0.0):
    """Simulate one study, and say whether any interval leaves out zero: ours, and one over the images alone.

    `deviations` are those of the baseline's AUROC and of the others' over seeds, in points.
    """
    labels = np.zeros(IMAGES, int)
    shared = rng.normal(size=(2, IMAGES))
    scores, aurocs = [], []
    for method in range(methods + 1):
        own = rng.normal(size=(2, IMAGES))
        aurocs.append([])
        for _ in range(seeds if method else baseline_seeds):
            auroc = 80 + gain * bool(method) + deviations[bool(method)] * rng.normal()
            known, ood = np.sqrt([0.6, 0.3, 0.1]) @ np.stack([shared, own, rng.normal(size=(2, IMAGES))], 1)
            ood = ood + np.sqrt(2) * norm.ppf(min(auroc, 99.9) / 100)
            scores.append({str(method): Scores(known, {"a": ood}, known, labels, {"a": labels - 1}, None, labels + 1)})
            aurocs[-1].append(metrics.auroc(known, ood))
    draws = bootstrap.resampled_auroc(scores, draws=100)
    ours, naive = [], []
    for method in range(1, methods + 1):
        differences = draws[str(method)] - draws["0"]
        ours.append(bootstrap.Gain(aurocs[method], aurocs[0], np.var(differences)).interval(methods))
        naive.append(bootstrap.interval(differences))
    return [any(low > 0 or high < 0 for low, high in intervals) for intervals in (ours, naive)]


def rates(studies, *args, **options):
    rng = np.random.default_rng(0)
    return 100 * np.mean([finds_a_difference(rng, *args, **options) for _ in range(studies)], 0)


if __name__ == "__main__":
    print("seeds, the baseline's, methods, deviations, gain: % of 1,000 studies with a finding (ours, images alone)")
    for case in [
        (2, 2, 1, (1, 1), 0),
        (3, 3, 5, (1, 1), 0),
        (3, 3, 5, (0, 0), 0),
        (2, 5, 5, (0.3, 4), 0),
        (5, 5, 5, (0.3, 4), 0),
        *((seeds, seeds, 1, (1, 1), 8) for seeds in (2, 3, 5)),
    ]:
        print(*case, rates(1000, *case).round(1), flush=True)
