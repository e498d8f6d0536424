"""How ltood's folds compare with stratified random ones, on the features of a `frozen` run that had `val` or `test`.

    python benchmarks/splits.py RUN/bank.npz
    python benchmarks/splits.py large    # time and memory for 400,000 made-up features, with a class of 100,000

Each line gives the cross-validated accuracy, and the share of each set that `msp` rejects at the folds' `keep 95`.
"""

import resource
import sys
import time
from pathlib import Path

import numpy as np
import torch
from sklearn.model_selection import StratifiedKFold
from torch import Tensor
from torch.nn import functional as F

from ltood.data.splitting.folds import FOLDS, assign_folds, units_of
from ltood.features.bankfile import load_bank
from ltood.models.probe import fit_probe


def compare(vectors: np.ndarray, labels: np.ndarray, others: dict[str, tuple[np.ndarray, np.ndarray]]) -> None:
    """Print the figures of both kinds of folds, beside the whole head's accuracy on the `others`."""
    features, targets, classes = torch.tensor(vectors), torch.tensor(labels), int(labels.max()) + 1
    whole = fit_probe(features, targets, classes, tau=1, decay=1e-3)
    new = {name: F.linear(torch.tensor(values), *whole) for name, (values, _) in others.items()}
    for name, logits in new.items():
        print(f"{name}: accuracy {100 * (logits.argmax(1).numpy() == others[name][1]).mean():.1f}")
    sizes = np.bincount(units_of(vectors, labels, None, by_scene=True))
    print(
        f"{sizes[sizes > 1].sum() / len(labels):.0%} of the training images are joined, at most {sizes.max()} at once"
    )
    random = np.empty_like(labels)
    for fold, (_, rows) in enumerate(StratifiedKFold(FOLDS, shuffle=True, random_state=0).split(vectors, labels)):
        random[rows] = fold
    for title, folds in (("ltood", assign_folds(vectors, labels)), ("random", random)):
        logits = torch.zeros(len(labels), classes)
        for held in (torch.tensor(folds == fold) for fold in range(FOLDS)):
            logits[held] = F.linear(
                features[held], *fit_probe(features[~held], targets[~held], classes, 1, 1e-3, whole)
            )
        accuracy = (logits.argmax(1) == targets)[folds >= 0].double().mean()
        threshold = msp(logits[folds >= 0]).quantile(0.95)
        rejected = ", ".join(f"{(msp(one) > threshold).double().mean():.1%} of {name}" for name, one in new.items())
        print(f"{title} folds: accuracy {100 * accuracy:.1f}; rejects {rejected}", flush=True)


def msp(logits: Tensor) -> Tensor:
    return -logits.double().softmax(1).amax(1)


def large(images: int = 400_000, width: int = 384) -> None:
    """Print the cost of the folds, and how many of 20,000 pairs of near-duplicates they part."""
    rng = np.random.default_rng(0)
    labels = np.r_[np.zeros(100_000, dtype=np.int64), 1 + np.arange(images - 100_000) // 40]
    vectors = rng.standard_normal((images, width), dtype=np.float32)
    for first in range(0, images, 20):
        vectors[first + 1] = vectors[first] + 0.2 * vectors[first + 1]
    before, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    folds = assign_folds(vectors, labels)
    megabytes = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
    print(f"{time.process_time() - began:.0f} CPU seconds, and {megabytes:.0f} MB besides the features")
    parted = folds[::20] != folds[1::20]
    print(f"pairs parted: {parted[:5000].mean():.1%} in the large class, and {parted[5000:].mean():.1%} in the others")


if __name__ == "__main__":
    if sys.argv[1] == "large":
        large()
    else:
        bank = load_bank(Path(sys.argv[1]))
        roles = {"train": bank.train, "val": bank.val, "test": bank.test}
        sets = {role: (25 * F.normalize(one.backbone_output).numpy(), one.labels) for role, one in roles.items() if one}
        compare(*sets.pop("train"), sets)
