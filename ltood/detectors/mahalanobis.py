"""The Mahalanobis family: the least squared distance to a class mean, in a covariance's metric."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ltood.detectors.base import Detector, Inputs, Training, need
from ltood.detectors.linalg import ClassStatistics, low_rank, scatter, squared_distances, unit, whitening
from ltood.errors import require


def nearest(whitened: Tensor, centres: Tensor) -> Tensor:
    return squared_distances(whitened, centres).amin(1).clamp(min=0)


@dataclass(eq=False)
class Ridged(Detector):
    """`ridge` is absolute. Left out, it is `relative_ridge` times the pooled covariance's mean eigenvalue."""

    on_sphere: ClassVar[bool]
    sweep = {"relative_ridge": (0.001, 0.01, 0.1, 0.3, 1.0, 3.0, 10.0)}
    ridge: float | None = None
    relative_ridge: float = 1.0

    def check(self) -> None:
        require((self.ridge or 0) >= 0 and self.relative_ridge > 0, "the ridge cannot be negative")

    def resolve_ridge(self, statistics: ClassStatistics) -> float:
        if self.ridge is not None:
            self.derived["relative_ridge"] = None
            return self.ridge
        self.derived["ridge"] = self.relative_ridge * statistics.mean_eigenvalue()
        need(self.derived["ridge"] > 0, "no class has two different images, so there is no covariance")
        return self.derived["ridge"]

    def _mapped(self, x: Inputs) -> Tensor:
        return unit(x.features.double()) if self.on_sphere else x.features.double()


@dataclass(eq=False)
class RawPooled(Ridged):
    """One covariance for all classes, of the features as they are."""

    name, on_sphere = "rp_md", False

    def _fit(self, train: Training) -> None:
        statistics = ClassStatistics(train.features, train.labels, self.on_sphere)
        self.whiten = whitening(statistics.pooled_covariance(), self.resolve_ridge(statistics))
        need(self.whiten.shape[1], "no class has two different images, so there is no covariance")
        self.centres = statistics.means @ self.whiten

    def _score(self, x: Inputs) -> Tensor:
        return nearest(self._mapped(x) @ self.whiten, self.centres)


@dataclass(eq=False)
class HPM(RawPooled):
    """Hyperspherical Pooled Mahalanobis (Peng, Chen and Gu): one covariance, of the features' directions."""

    name, on_sphere = "hpm", True


@dataclass(eq=False)
class PerClass(Ridged):
    """A covariance for each class, kept as its non-zero directions: at most N x d numbers, not K x d x d.

    A class with one image has only the ridge.
    """

    name, on_sphere = "mahalanobis", False

    def check(self) -> None:
        super().check()
        require(self.ridge != 0, "the ridge must be positive: a small class's covariance is singular")

    def _fit(self, train: Training) -> None:
        statistics = ClassStatistics(train.features, train.labels, self.on_sphere)
        ridge, self.means = self.resolve_ridge(statistics), statistics.means
        ranks = (statistics.counts - 1).clamp(max=self.means.shape[1])
        self.owner = torch.repeat_interleave(ranks)
        self.basis = self.means.new_zeros(len(self.owner), self.means.shape[1])
        self.offsets = self.means.new_zeros(len(self.owner))
        sizes = ranks.tolist()
        parts = self.basis.split(sizes), self.offsets.split(sizes), self.means, statistics.residuals_by_class()
        for basis, offsets, mean, residuals in zip(*parts, strict=True):
            # (S + rI)^-1 = (I - V diag(s / (s + r)) V^T) / r
            values, vectors = low_rank(residuals)
            basis[: len(values)] = vectors * (values / (values + ridge)).sqrt()[:, None]
            offsets.copy_(basis @ mean)

    def _score(self, x: Inputs) -> Tensor:
        v = self._mapped(x)
        distances = squared_distances(self.means, v)
        for basis, offsets, owner in zip(*(t.split(2048) for t in (self.basis, self.offsets, self.owner)), strict=True):
            explained = torch.addmm(offsets[:, None], basis, v.T, beta=-1).square_()
            distances.index_add_(0, owner, explained, alpha=-1)
        return distances.amin(0).clamp(min=0) / self.params["ridge"]


@dataclass(eq=False)
class SpherePerClass(PerClass):
    name, on_sphere = "hc_md", True


@dataclass(eq=False)
class MDS(Detector):
    """What OpenOOD calls Mahalanobis: pooled, with a pseudo-inverse and no ridge (Lee et al., 2018)."""

    name = "mds"

    def _fit(self, train: Training) -> None:
        statistics = ClassStatistics(train.features, train.labels, on_sphere=False)
        within = scatter(statistics.residuals()) / len(train.features)
        self.whiten = whitening(within)
        need(self.whiten.shape[1], "no class has two different images, so there is no covariance")
        self.centres = statistics.means @ self.whiten
        self._fit_background(statistics, within)

    def _fit_background(self, statistics: ClassStatistics, within: Tensor) -> None:
        pass

    def _score(self, x: Inputs) -> Tensor:
        return nearest(x.features.double() @ self.whiten, self.centres)


@dataclass(eq=False)
class RMDS(MDS):
    """`mds` less the distance under one Gaussian for all training features (Ren et al., 2021)."""

    name = "rmds"

    def _fit_background(self, statistics: ClassStatistics, within: Tensor) -> None:
        shares = statistics.counts.double() / statistics.counts.sum()
        self.mean = shares @ statistics.means
        between = (statistics.means - self.mean) * shares.sqrt()[:, None]
        self.background = whitening(within + between.T @ between)

    def _score(self, x: Inputs) -> Tensor:
        return super()._score(x) - ((x.features - self.mean) @ self.background).square().sum(1)
