"""The Mahalanobis family: the least squared distance to a class mean, in a covariance's metric."""

from typing import ClassVar

import torch
from torch import Tensor

from ltood.detectors.base import Detector
from ltood.detectors.linalg import ClassStatistics, principal, squared_distances, unit, whitening
from ltood.detectors.registry import register_detector
from ltood.detectors.training import Training, need
from ltood.errors import require

BLOCK = 512  # rows of the per-class bases in one product
NO_COVARIANCE = "no class has two different images, so there is no covariance"


class Gaussian(Detector):
    """The base of the family. Unless `forward` is replaced, all classes share the metric that `whiten` gives."""

    on_sphere: ClassVar[bool] = False  # whether it models the features' directions, or the features as they are

    def _mapped(self, features: Tensor) -> Tensor:
        return unit(features.double()) if self.on_sphere else features.double()

    def _set_metric(self, statistics: ClassStatistics, whiten: Tensor) -> None:
        need(whiten.shape[1], NO_COVARIANCE)
        self.whiten = whiten
        self.centres = statistics.means @ whiten

    def _distances(self, features: Tensor) -> Tensor:
        return squared_distances(self._mapped(features) @ self.whiten, self.centres)

    def forward(self, features: Tensor) -> Tensor:
        return self._distances(features).amin(1).clamp(min=0)


class Ridged(Gaussian):
    """A Gaussian with a `ridge`, which by default is `relative_ridge` times the pooled mean eigenvalue."""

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
        need(self.derived["ridge"] > 0, NO_COVARIANCE)
        return self.derived["ridge"]


@register_detector
class RawPooled(Ridged):
    """One covariance for all classes, of the features as they are."""

    name = "rp_md"

    def learn(self, training: Training) -> None:
        statistics = training.statistics(self.on_sphere)
        self._set_metric(statistics, whitening(*statistics.pooled_spectrum, self.resolve_ridge(statistics)))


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
        nearer_half = (
            self._distances(features).topk((len(self.centres) + 1) // 2 + 1, largest=False, sorted=False).values
        )
        return nearer_half.amin(1).clamp(min=0) / nearer_half.amax(1).clamp(min=1e-12)


@register_detector
class PerClass(Ridged):
    """A covariance for each class, kept as its non-zero directions: at most N x d numbers, not K x d x d.

    A class with one image has only the ridge.
    """

    name = "mahalanobis"

    def check(self) -> None:
        super().check()
        require(self.ridge != 0, "the ridge must be positive: a small class's covariance is singular")

    def learn(self, training: Training) -> None:
        statistics = training.statistics(self.on_sphere)
        ridge = self.resolve_ridge(statistics)
        self.origin = statistics.overall_mean
        self.means = statistics.means - self.origin
        width = self.means.shape[1]

        # Row j of each class's basis starts with j zeros. Sorted by j, a whole block of rows can skip those columns.
        ranks = (statistics.counts - 1).clamp(max=width)
        owner = torch.repeat_interleave(ranks)
        place_in_class = torch.arange(len(owner), device=owner.device) - (ranks.cumsum(0) - ranks)[owner]
        zeros, order = place_in_class.sort(stable=True)
        self.owner = owner[order]
        self.first_columns = zeros[::BLOCK].tolist()

        # float32 is twice as fast, and good to about six digits unless a small ridge magnifies its rounding.
        is_large = len(owner) * width > 1 << 20
        is_tame = ridge >= 0.25 * statistics.mean_variance
        dtype = torch.float32 if is_large and is_tame and owner.is_cpu else torch.float64
        self.basis = self.means.new_zeros(len(owner), width, dtype=dtype)
        self.offsets = self.basis.new_zeros(len(owner))
        rows_by_class = order.argsort().split(ranks.tolist())
        for (values, vectors), rows, mean in zip(statistics.class_spectra(), rows_by_class, self.means, strict=True):
            # (S + rI)^-1 = (I - B^T B) / r, for B = diag(sqrt(s / (s + r))) V^T and for any rotation of it.
            basis = torch.linalg.qr(vectors * (values / (values + ridge)).sqrt()[:, None], mode="r").R
            self.basis[rows[: len(basis)]] = basis.to(dtype)
            self.offsets[rows[: len(basis)]] = (basis @ mean).to(dtype)

    def forward(self, features: Tensor) -> Tensor:
        v = self._mapped(features) - self.origin
        columns = v.T.to(self.basis.dtype)
        explained = columns.new_zeros(len(self.means), v.shape[0])
        for block, first in enumerate(self.first_columns):
            rows = slice(block * BLOCK, (block + 1) * BLOCK)
            along = torch.addmm(self.offsets[rows, None], self.basis[rows, first:], columns[first:], beta=-1)
            explained.scatter_add_(0, self.owner[rows, None].expand_as(along), along.square_())
        return (squared_distances(self.means, v) - explained).amin(0).clamp(min=0) / self.params["ridge"]


@register_detector
class SpherePerClass(PerClass):
    """`mahalanobis` of the features' directions."""

    name = "hc_md"
    on_sphere = True


@register_detector
class MDS(Gaussian):
    """What OpenOOD calls Mahalanobis: pooled, with a pseudo-inverse and no ridge (Lee et al., 2018)."""

    name = "mds"

    def learn(self, training: Training) -> None:
        statistics = training.statistics(self.on_sphere)
        values, vectors = statistics.pooled_spectrum
        self._set_metric(statistics, whitening(values * statistics.freedom / len(training.features), vectors))


@register_detector
class RMDS(MDS):
    """`mds` less the distance under one Gaussian for all training features (Ren et al., 2021)."""

    name = "rmds"

    def learn(self, training: Training) -> None:
        super().learn(training)
        statistics = training.statistics(self.on_sphere)
        self.mean = statistics.overall_mean
        self.background = whitening(*principal(statistics.total_covariance))

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features) - ((self._mapped(features) - self.mean) @ self.background).square().sum(1)


@register_detector
class SphereRMDS(RMDS):
    """`rmds` of the features' directions (Müller and Hein, 2025)."""

    name = "rmds_pp"
    on_sphere = True
