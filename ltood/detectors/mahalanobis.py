"""The Mahalanobis family: the least squared distance to a class mean, in a covariance's metric."""

from typing import ClassVar

import torch
from torch import Tensor

from ltood.detectors.base import Detector
from ltood.detectors.errors import need
from ltood.detectors.linalg import ClassStatistics, squared_distances, unit, whitening
from ltood.detectors.registry import register_detector
from ltood.detectors.training import Training
from ltood.errors import require


def nearest(whitened: Tensor, centres: Tensor) -> Tensor:
    return squared_distances(whitened, centres).amin(1).clamp(min=0)


class Ridged(Detector):
    """`ridge` is absolute. Left out, it is `relative_ridge` times the pooled covariance's mean eigenvalue."""

    on_sphere: ClassVar[bool]
    sweep = {"relative_ridge": (0.001, 0.01, 0.1, 0.3, 1.0, 3.0, 10.0)}
    replaces = {"ridge": "relative_ridge"}
    ridge: float | None = None
    relative_ridge: float = 1.0

    def check(self) -> None:
        require((self.ridge or 0) >= 0 and self.relative_ridge > 0, "the ridge cannot be negative")

    def resolve_ridge(self, statistics: ClassStatistics) -> float:
        if self.ridge is not None:
            self.derived["relative_ridge"] = None
            return self.ridge
        self.derived["ridge"] = self.relative_ridge * statistics.mean_variance
        need(self.derived["ridge"] > 0, "no class has two different images, so there is no covariance")
        return self.derived["ridge"]

    def _mapped(self, features: Tensor) -> Tensor:
        return unit(features.double()) if self.on_sphere else features.double()


@register_detector
class RawPooled(Ridged):
    """One covariance for all classes, of the features as they are."""

    name = "rp_md"
    on_sphere = False

    def learn(self, training: Training) -> None:
        statistics = training.statistics(self.on_sphere)
        self.whiten = whitening(*statistics.pooled_spectrum, self.resolve_ridge(statistics))
        need(self.whiten.shape[1], "no class has two different images, so there is no covariance")
        self.centres = statistics.means @ self.whiten

    def forward(self, features: Tensor) -> Tensor:
        return nearest(self._mapped(features) @ self.whiten, self.centres)


@register_detector
class HPM(RawPooled):
    """Hyperspherical Pooled Mahalanobis (Peng, Chen and Gu): one covariance, of the features' directions."""

    name = "hpm"
    on_sphere = True


@register_detector
class HPMRatio(HPM):
    """`hpm`'s least class distance over the median of the distances to the other classes.

    It asks how much nearer the nearest class is than a typical one, which suits a frozen pretrained backbone. Of an
    even number of other classes the median is the farther of the middle two, so with two or three classes the
    divisor is the distance to the farthest.
    """

    name = "hpm_ratio"

    def learn(self, training: Training) -> None:
        super().learn(training)
        need(len(self.centres) > 1, "it needs training images of two classes")

    def forward(self, features: Tensor) -> Tensor:
        distances = squared_distances(self._mapped(features) @ self.whiten, self.centres)
        nearer_half = distances.topk((len(self.centres) + 1) // 2 + 1, largest=False).values
        return nearer_half[:, 0].clamp(min=0) / nearer_half[:, -1].clamp(min=1e-12)


@register_detector
class PerClass(Ridged):
    """A covariance for each class, kept as its non-zero directions: at most N x d numbers, not K x d x d.

    A class with one image has only the ridge.
    """

    name = "mahalanobis"
    on_sphere = False

    def check(self) -> None:
        super().check()
        require(self.ridge != 0, "the ridge must be positive: a small class's covariance is singular")

    def learn(self, training: Training) -> None:
        statistics = training.statistics(self.on_sphere)
        ridge, self.means = self.resolve_ridge(statistics), statistics.means
        ranks = (statistics.counts - 1).clamp(max=self.means.shape[1])
        self.owner = torch.repeat_interleave(ranks)
        self.basis = self.means.new_zeros(len(self.owner), self.means.shape[1])
        self.offsets = self.means.new_zeros(len(self.owner))
        sizes = ranks.tolist()
        parts = self.basis.split(sizes), self.offsets.split(sizes), self.means, statistics.class_spectra()
        for basis, offsets, mean, (values, vectors) in zip(*parts, strict=True):
            # (S + rI)^-1 = (I - V diag(s / (s + r)) V^T) / r
            basis[: len(values)] = vectors * (values / (values + ridge)).sqrt()[:, None]
            offsets.copy_(basis @ mean)

    def forward(self, features: Tensor) -> Tensor:
        v = self._mapped(features)
        distances = squared_distances(self.means, v)
        for basis, offsets, owner in zip(*(t.split(2048) for t in (self.basis, self.offsets, self.owner)), strict=True):
            explained = torch.addmm(offsets[:, None], basis, v.T, beta=-1).square_()
            distances.index_add_(0, owner, explained, alpha=-1)
        return distances.amin(0).clamp(min=0) / self.params["ridge"]


@register_detector
class SpherePerClass(PerClass):
    name = "hc_md"
    on_sphere = True


@register_detector
class MDS(Detector):
    """What OpenOOD calls Mahalanobis: pooled, with a pseudo-inverse and no ridge (Lee et al., 2018)."""

    name = "mds"

    def learn(self, training: Training) -> None:
        statistics = training.statistics()
        values, vectors = statistics.pooled_spectrum
        self.whiten = whitening(values * statistics.freedom / len(training.features), vectors)
        need(self.whiten.shape[1], "no class has two different images, so there is no covariance")
        self.centres = statistics.means @ self.whiten

    def forward(self, features: Tensor) -> Tensor:
        return nearest(features.double() @ self.whiten, self.centres)


@register_detector
class RMDS(MDS):
    """`mds` less the distance under one Gaussian for all training features (Ren et al., 2021)."""

    name = "rmds"

    def learn(self, training: Training) -> None:
        super().learn(training)
        self.mean = training.mean
        self.background = whitening(*training.spectrum)

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features) - ((features - self.mean) @ self.background).square().sum(1)
