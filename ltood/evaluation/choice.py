"""The default detector, chosen with no test image.

A few hundred images tell detectors apart only roughly, and the best of many by chance is flattered. So one detector
is preferred for each kind of model, and it gives way only to one that is clearly ahead.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from ltood.evaluation.metrics import auroc
from ltood.evaluation.results import Estimate

PREFERRED = ("fusion", "hpm")
PREFERRED_ON_FROZEN = ("guarded_msp", "msp")
PARTS = 5  # validation images are dealt into so many parts, whose AUROCs show the luck of the images
FAR_SHARE = 0.2  # the weight of the made-up images in a detector's merit
LEAST_LEAD = {"ood_val": 1.0, "classes left out": 2.0}  # leaving classes out flatters the distances
SURE_LEAD = 6.0  # so large a lead counts however much it varies, as the preferred detector may be the erratic one
USELESS_AUROC = 60.0


@dataclass(frozen=True)
class Evidence:
    """One detector's AUROC in each part of the images or fold of the classes, and against the made-up images."""

    on: Literal["classes left out", "ood_val"]
    aurocs: np.ndarray
    overall: float
    far_auroc: float | None

    def estimate(self) -> Estimate:
        spread = _standard_error(self.aurocs) if self.on == "ood_val" else _deviation(self.aurocs)
        return {"on": self.on, "auroc": self.overall, "spread": spread, "far_auroc": self.far_auroc}

    @property
    def merits(self) -> np.ndarray:
        return self.aurocs if self.far_auroc is None else (1 - FAR_SHARE) * self.aurocs + FAR_SHARE * self.far_auroc


def _deviation(values: np.ndarray) -> float:
    """One value says nothing of the spread, so it gets the widest that a rate can have."""
    return float(np.std(values, ddof=1)) if len(values) > 1 else 50.0


def _standard_error(values: np.ndarray) -> float:
    return _deviation(values) / len(values) ** 0.5


def evidence_on_ood_val(known: np.ndarray, outliers: list[np.ndarray], far_auroc: float | None) -> Evidence:
    parts = min(PARTS, len(known), *map(len, outliers))
    aurocs = [np.mean([auroc(known[part::parts], ood[part::parts]) for ood in outliers]) for part in range(parts)]
    return Evidence("ood_val", np.array(aurocs), float(np.mean([auroc(known, ood) for ood in outliers])), far_auroc)


def preferred(labels: list[str], is_frozen: bool = False) -> str:
    order = (*PREFERRED_ON_FROZEN, *PREFERRED) if is_frozen else PREFERRED
    return next(label for label in (*order, *labels) if label in labels)


def choose(labels: list[str], evidence: dict[str, Evidence], is_frozen: bool) -> tuple[str, str]:
    """The default among `labels`, and a sentence on why."""
    usual = preferred([label for label in labels if label in evidence] or labels, is_frozen)
    if usual not in evidence:
        cause = "Too few classes can be left out" if is_frozen else "The network was trained on every class"
        return usual, (
            f"{usual} is the default by a fixed preference. {cause}, so only data.val and data.ood_val, a few unknown "
            "images, could give an unbiased estimate to choose by."
        )
    on = evidence[usual].on
    leads = {label: other.merits - evidence[usual].merits for label, other in evidence.items() if label in labels}
    clear = {
        k: v.mean() for k, v in leads.items() if v.mean() > np.clip(2 * _standard_error(v), LEAST_LEAD[on], SURE_LEAD)
    }
    basis = f"on {'ood_val' if on == 'ood_val' else 'classes that were left out'}"
    basis += "" if evidence[usual].far_auroc is None else " and on made-up far images"
    if not clear:
        return (
            usual,
            f"{usual} is the default: it is preferred for this kind of model, and no other is clearly ahead {basis}.",
        )
    best = max(clear, key=clear.__getitem__)
    return best, f"{best} is the default: it is {clear[best]:.1f} points ahead of the usual {usual} {basis}."


def verdict(aurocs: dict[str, float], basis: str) -> str | None:
    """A sentence for the top of every view, if no detector is of use."""
    if not aurocs or max(aurocs.values()) >= USELESS_AUROC:
        return None
    return (
        f"Nothing here tells known images from unknown ones: the best AUROC {basis} is {max(aurocs.values()):.0f}, and "
        "guessing gives 50. Do not rely on this model to reject anything."
    )
