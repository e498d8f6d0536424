"""The cost of fitting a frozen backbone's head to many classes, on made-up features.

    python benchmarks/many_classes.py [memory] [separated] [overlapping] [unseparable]

`memory` is the peak for 400,000 features of 8,000 classes. The others are a run's 11 fits for 1,000 classes of 16.
Times are CPU seconds, summed over the threads. "Bare" is the two matrix products that any gradient needs.
"""

import resource
import sys
import time
from contextlib import suppress
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional as F

from ltood.models import probe

WIDTH = 384
DECAY = 1e-3
SIGNALS = {"separated": 1.0, "overlapping": 0.45, "unseparable": 0.0}


def made_up(labels: Tensor, signal: float) -> Tensor:
    """Return features of length 25 with a common direction, a decaying spectrum and families of ten similar classes."""
    torch.manual_seed(0)
    classes = int(labels.max()) + 1
    spectrum = F.normalize(torch.arange(1, WIDTH + 1) ** -0.5, dim=0)
    families = torch.randn(classes, WIDTH)[torch.arange(classes) // 10]
    centres = signal * (0.8 * families + 0.6 * torch.randn(classes, WIDTH))
    common, rotation = 0.7 * F.normalize(torch.randn(WIDTH), dim=0), torch.linalg.qr(torch.randn(WIDTH, WIDTH)).Q
    features = torch.empty(len(labels), WIDTH)
    for part, of in zip(features.split(4096), labels.split(4096), strict=True):
        part.copy_(25 * F.normalize((centres[of] + torch.randn(part.shape)) * spectrum @ rotation + common))
    return features


def fits(signal: float, classes: int = 1000, images: int = 16) -> str:
    """Fit the whole head, and then each fold's two heads from it, as a run does."""
    labels = torch.arange(classes).repeat_interleave(images)
    features, folds = made_up(labels, signal), torch.arange(len(labels)) % 5
    real, passes, correct = probe.probe_loss, [], 0

    def counted(head: Tensor, features: Tensor, labels: Tensor, decay: float) -> probe.Loss:
        passes.append(len(head) * len(features))
        return real(head, features, labels, decay)

    with mock.patch.object(probe, "probe_loss", counted):
        began = time.process_time()
        weight, bias = probe.fit_probe(features, labels, classes, 1, DECAY)
        for fold in range(5):
            rows = folds != fold
            head = probe.fit_probe(features[rows], labels[rows], classes, 1, DECAY, (weight, bias))
            correct += int((F.linear(features[~rows], *head).argmax(1) == labels[~rows]).sum())
            rows &= labels % 5 != fold
            known, renumbered = labels[rows].unique(return_inverse=True)
            probe.fit_probe(features[rows], renumbered, len(known), 1, DECAY, (weight[known], bias[known]))
        seconds = time.process_time() - began
    began = time.process_time()
    for part in features.split(1024):
        (part @ weight.T).T @ part
    bare = (time.process_time() - began) * sum(passes) / (len(labels) * classes)
    return (
        f"{seconds:.1f} s for {len(passes)} passes, {seconds / bare:.2f} times bare; "
        f"held-out accuracy {100 * correct / len(labels):.1f}"
    )


def memory(classes: int = 8000, images: int = 400_000) -> str:
    """Begin a fit, with each pass cut to a few chunks, and stop it once its history of steps is full."""
    labels = torch.arange(images) % classes
    features = made_up(labels, SIGNALS["overlapping"])
    real, seconds = probe.probe_loss, []

    def shortened(head: Tensor, features: Tensor, labels: Tensor, decay: float) -> probe.Loss:
        if len(seconds) == 2 * probe.HISTORY:
            raise StopIteration
        began = time.process_time()
        loss = real(head, features[:classes], labels[:classes], decay)
        seconds.append((time.process_time() - began) * images / classes)
        return loss

    before = _peak_bytes()
    with mock.patch.object(probe, "probe_loss", shortened), suppress(StopIteration):
        probe.fit_probe(features, labels, classes, 1, DECAY)
    return (
        f"{(_peak_bytes() - before) / 1e6:.0f} MB besides the features after {len(seconds)} short passes, and "
        f"probe_bytes says {probe.probe_bytes(images, classes, WIDTH) / 1e6:.0f}; "
        f"a whole pass would take {sum(seconds) / len(seconds):.0f} s"
    )


def _peak_bytes() -> int:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


if __name__ == "__main__":
    for name in sys.argv[1:] or ["memory", *SIGNALS]:
        print(f"{name}: {memory() if name == 'memory' else fits(SIGNALS[name])}", flush=True)
