"""All that is fitted on top of a fixed backbone: the whitening and the head. A run and its folds do the same."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ltood.features.embedded import Embedded
from ltood.features.label_noise import judge_labels
from ltood.models.probe import fit_probe
from ltood.models.whitening import Whitening
from ltood.provenance import Probe

ROWS = 4096  # that are whitened at a time


class Top(NamedTuple):
    """A head, and the whitening before it if there is one."""

    whitening: Whitening | None
    weight: Tensor
    bias: Tensor

    def seen(self, embedded: Embedded) -> Embedded:
        """Return a set with the features that this head takes, and without another head's logits."""
        outputs = {name: values for name, values in embedded.outputs.items() if name != "logits"}
        if self.whitening:
            outputs["features"] = _whitened(self.whitening, outputs["unwhitened"])
        return replace(embedded, outputs=outputs)

    def logits(self, features: Tensor) -> Tensor:
        return torch.addmm(self.bias, features.to(self.weight.device), self.weight.T)


def fit_top(
    train: Embedded, classes: int, probe: Probe, device: torch.device, start: tuple[Tensor, Tensor] | None = None
) -> Top:
    """Fit a head with PC-ERM. A whitened one leaves out the images whose labels are probably wrong.

    `start` is a head for nearly the same features, which saves time.
    """
    labels = torch.as_tensor(train.labels, device=device)
    if "unwhitened" not in train.outputs:
        return Top(None, *fit_probe(train.features.to(device), labels, classes, probe["tau"], probe["decay"], start))
    vectors = train.outputs["unwhitened"].to(device)
    trusted, metric, *_ = judge_labels(vectors, labels)
    whitening = Whitening(vectors.shape[1], probe["length"]).to(device)
    whitening.load_state_dict({"origin": metric.origin, "matrix": metric.whiten})
    del metric
    features = _whitened(whitening, vectors[trusted])
    return Top(whitening, *fit_probe(features, labels[trusted], classes, probe["tau"], probe["decay"], start))


def _whitened(whitening: Whitening, vectors: Tensor) -> Tensor:
    features = torch.empty_like(vectors)
    for part, rows in zip(features.split(ROWS), vectors.split(ROWS), strict=True):
        part.copy_(whitening(rows))
    return features
