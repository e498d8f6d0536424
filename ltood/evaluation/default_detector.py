"""The default detector, chosen with no test image.

A few hundred images tell detectors apart only roughly, and the best of many by chance is flattered. So one detector
is preferred for each kind of model, and it gives way only to one that is clearly ahead.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from ltood.metrics.metrics import shares_below
from ltood.results import Estimate

PREFERRED = ("fusion", "hpm")
PREFERRED_ON_FROZEN = ("guarded_odds", "guarded_msp", "msp")
FAR_SHARE = 0.2  # the weight of the made-up images in a detector's merit
LEAST_LEAD = {"ood_val": 1.0, "classes left out": 2.0}  # leaving classes out flatters the distances
SURE_LEAD = 6.0  # so large a lead counts however much it varies, as the preferred detector may be the erratic one
USELESS_AUROC = 60.0


@dataclass(frozen=True)
class Evidence:
    """One detector's estimated AUROC, and its AUROC against the made-up images.

    `samples` are independent, and the estimate varies as the sum of their means does. For classes left out, the one
    sample is the folds' AUROCs. For `ood_val` they are DeLong's placements of each set's images.
    """

    on: Literal["classes left out", "ood_val"]
    auroc: float
    samples: list[np.ndarray]
    far_auroc: float | None

    def estimate(self) -> Estimate:
        spread = _standard_error(self.samples) if self.on == "ood_val" else _variance(self.samples[0]) ** 0.5
        return {"on": self.on, "auroc": self.auroc, "spread": spread, "far_auroc": self.far_auroc}

    def lead_over(self, other: "Evidence") -> tuple[float, float]:
        """Return its lead in merit, which blends the two AUROCs, and that lead's standard error."""
        lead = self.auroc - other.auroc
        error = _standard_error([own - others for own, others in zip(self.samples, other.samples, strict=True)])
        if self.far_auroc is None or other.far_auroc is None:
            return lead, error
        return (1 - FAR_SHARE) * lead + FAR_SHARE * (self.far_auroc - other.far_auroc), (1 - FAR_SHARE) * error


def _variance(values: np.ndarray) -> float:
    """Return the sample variance. One value alone gets the widest that a rate can have."""
    return float(np.var(values, ddof=1)) if len(values) > 1 else 50.0**2


def _standard_error(samples: list[np.ndarray]) -> float:
    return sum(_variance(sample) / len(sample) for sample in samples) ** 0.5


def evidence_on_folds(aurocs: np.ndarray, far_auroc: float | None) -> Evidence:
    return Evidence("classes left out", float(np.mean(aurocs)), [aurocs], far_auroc)


def evidence_on_ood_val(known: np.ndarray, outliers: list[np.ndarray], far_auroc: float | None) -> Evidence:
    of_known = np.mean([100 * (1 - shares_below(np.sort(ood), known)) for ood in outliers], 0)
    of_outliers = [100 * shares_below(np.sort(known), ood) / len(outliers) for ood in outliers]
    return Evidence("ood_val", float(of_known.mean()), [of_known, *of_outliers], far_auroc)


def preferred(labels: list[str], is_frozen: bool = False) -> str:
    order = (*PREFERRED_ON_FROZEN, *PREFERRED) if is_frozen else PREFERRED
    return next(label for label in (*order, *labels) if label in labels)


def choose(labels: list[str], evidence: dict[str, Evidence], is_frozen: bool) -> tuple[str, str]:
    """Return the default among `labels`, and a sentence on why."""
    usual = preferred([label for label in labels if label in evidence] or labels, is_frozen)
    if usual not in evidence:
        cause = "Too few classes can be left out" if is_frozen else "The network was trained on every class"
        needed = "data.ood_val" if is_frozen else "data.ood_val, with data.val,"
        return usual, (
            f"{usual} is the default by a fixed preference. {cause}, so only a few unknown images as {needed} could "
            "give an unbiased estimate to choose by."
        )
    on = evidence[usual].on
    if on != "ood_val" and usual == PREFERRED_ON_FROZEN[0]:
        return (
            usual,
            f"{usual} is the default for this kind of model. Only unknown images as data.ood_val can change that.",
        )
    leads = {label: other.lead_over(evidence[usual]) for label, other in evidence.items() if label in labels}
    clear = {k: lead for k, (lead, error) in leads.items() if lead > np.clip(2 * error, LEAST_LEAD[on], SURE_LEAD)}
    basis = f"on {'ood_val' if on == 'ood_val' else 'classes that were left out'}"
    basis += "" if evidence[usual].far_auroc is None else " and on made-up far images"
    if not clear:
        return (
            usual,
            f"{usual} is the default: it is preferred for this kind of model, and no other is clearly ahead {basis}.",
        )
    best = max(clear, key=clear.__getitem__)
    return best, f"{best} is the default: it is clearly ahead of the usual {usual} {basis}."


def verdict(aurocs: dict[str, float], basis: str, error: float = 0.0) -> str | None:
    """Return a sentence for the top of every view, if no detector is of use by more than `error`."""
    if not aurocs or max(aurocs.values()) >= USELESS_AUROC + error:
        return None
    return (
        f"Nothing here tells known images from unknown ones: the best AUROC {basis} is {max(aurocs.values()):.0f}, and "
        "guessing gives 50. Do not rely on this model to reject anything."
    )
