"""Scores from how much of a feature lies in the training features' principal subspace."""

import math

import numpy as np
import torch
from torch import Tensor

from ltood.detectors.base import Detector
from ltood.detectors.linalg import CHUNK, energy, length, principal, scatter, unit
from ltood.detectors.registry import register_detector
from ltood.detectors.training import Training, need
from ltood.errors import require


def count_for_variance(values: Tensor, share: float) -> int:
    """Return the fewest principal directions that hold `share` of the variance."""
    return int((values.cumsum(0) < share * values.sum()).sum()) + 1


def _require_dim(dim: int | None) -> None:
    require(dim is None or dim >= 1, "dim must be at least 1")


def _rank(values: Tensor) -> int:
    return int((values > 0).sum())


def _need_rank(dim: int, values: Tensor, spare: int) -> None:
    """Refuse a `dim` that leaves fewer than `spare` of the directions that the features span."""
    rank = _rank(values)
    need(1 <= dim <= rank - spare, f"dim is {dim}, and the training features span only {rank} dimensions")


@register_detector
class ENCORE(Detector):
    """`-logsumexp_c(kappa cos(w_c, h))`, with `kappa = exp(lam |P h| / |h|)`, as in ENCORE's Algorithm 1.

    `P` projects on the top `dim` principal directions of the training features. Left out, `dim` is the fewest
    directions that hold `variance_ratio` of the variance, and at least one for each class.
    """

    name = "encore"
    needs_head = True
    sweep = {"lam": (1.0, 2.0, 3.0, 4.0, 6.0), "variance_ratio": (0.8, 0.9, 0.95, 0.99)}
    replaces = {"dim": "variance_ratio"}
    lam: float = 3.0
    dim: int | None = None
    variance_ratio: float = 0.9

    def check(self) -> None:
        _require_dim(self.dim)
        require(0 < self.variance_ratio < 1, "variance_ratio must be between 0 and 1")

    def learn(self, training: Training) -> None:
        self.directions = self._top_directions(*training.spectrum)
        self.prototypes = unit(self.head_weight.double())

    def _top_directions(self, values: Tensor, vectors: Tensor) -> Tensor:
        if self.dim is None:
            one_a_class = min(len(self.head_weight), _rank(values))
            self.derived["dim"] = max(count_for_variance(values, self.variance_ratio), one_a_class)
        else:
            self.derived["variance_ratio"] = None
        dim = self.params["dim"]
        if dim != len(values):  # the whole space is well defined whatever the rank
            _need_rank(dim, values, spare=0)
        return vectors[:, :dim]

    def _energy(self, z: Tensor, compared: Tensor) -> Tensor:
        """Return the energy of the cosines of the direction `compared`, with `kappa` from the direction `z`."""
        kappa = (self.lam * (z @ self.directions).norm(dim=1, keepdim=True)).exp()
        return energy(kappa * (compared @ self.prototypes.T))

    def forward(self, features: Tensor) -> Tensor:
        z = unit(features.double())
        return self._energy(z, z)


@register_detector
class CentredENCORE(ENCORE):
    """`encore` with the cosine of `h` less the training mean to `w_c` less the head's mean row.

    Neural collapse aligns the centred features with the weights. On a long tail the uncentred ones share a large
    offset towards the frequent classes, which drowns the cosines. `P` is fitted to uncentred features, like the `h`
    that it projects.
    """

    name = "encore_centred"

    def learn(self, training: Training) -> None:
        need(len(self.head_weight) > 1, "it needs a head with two classes or more")
        self.mean = training.mean
        self.directions = self._top_directions(*principal(training.covariance + torch.outer(self.mean, self.mean)))
        weight = self.head_weight.double()
        self.prototypes = unit(weight - weight.mean(0))

    def forward(self, features: Tensor) -> Tensor:
        h = features.double()
        return self._energy(unit(h), unit(h - self.mean))


@register_detector
class ViM(Detector):
    """Energy plus the scaled residual outside the top `dim` directions, by default half (Wang et al., 2022)."""

    name = "vim"
    needs_head = True
    sweep = {"dim": (16, 64, 128, 256, 512, 1000)}
    dim: int | None = None

    def check(self) -> None:
        _require_dim(self.dim)

    def learn(self, training: Training) -> None:
        origin = -torch.linalg.pinv(self.head_weight.double(), rtol=1e-6) @ self.head_bias.double()
        offset = training.mean - origin
        values, vectors = principal(training.covariance + torch.outer(offset, offset))
        dim = self.dim or _rank(values) // 2
        self.derived["dim"] = dim
        _need_rank(dim, values, spare=1)
        self.origin = origin.float()
        self.outside = vectors[:, dim:].float()
        chunks = training.features.split(CHUNK)
        top = torch.cat([self.apply_head(chunk).amax(1) for chunk in chunks]).mean()
        need(top > 0, "the mean top logit is not positive, which would reverse its residual term")
        self.alpha = top / torch.cat([self._residual(chunk) for chunk in chunks]).mean()

    def _residual(self, h: Tensor) -> Tensor:
        return torch.linalg.vector_norm((h - self.origin) @ self.outside, dim=1)

    def forward(self, features: Tensor, logits: Tensor) -> Tensor:
        return self.alpha * self._residual(features) + energy(logits)


@register_detector
class NECO(Detector):
    """A standardised feature's share in the top `dim` directions: 100, or half if less (Ammar et al., 2024)."""

    name = "neco"
    sweep = {"dim": (10, 30, 100, 200, 400), "use_max_logit": (False, True)}
    dim: int | None = None
    use_max_logit: bool = False

    @property
    def reads(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("features", "logits") if self.use_max_logit else ("features",)

    def check(self) -> None:
        _require_dim(self.dim)

    def learn(self, training: Training) -> None:
        self.mean = training.mean
        covariance = training.covariance
        deviation = covariance.diagonal().sqrt()
        self.deviation = torch.where(deviation > 1e-12 * self.mean.abs(), deviation, 1)
        values, vectors = principal(covariance / torch.outer(self.deviation, self.deviation))
        dim = self.dim or min(100, _rank(values) // 2)
        self.derived["dim"] = dim
        _need_rank(dim, values, spare=0)
        need(dim < len(values), f"with dim {dim}, the whole space, every image has the same share")
        self.directions = vectors[:, :dim]

    def forward(self, features: Tensor, logits: Tensor | None = None) -> Tensor:
        g = (features - self.mean) / self.deviation
        share = (g @ self.directions).norm(dim=1) / length(g)
        return -share if logits is None else -share * logits.amax(1)


@register_detector
class CoP(Detector):
    """The PCA reconstruction error of the feature's direction (Fang et al., 2024)."""

    name = "cop"
    sweep = {"variance_ratio": [0.5, 0.7, 0.8, 0.85, 0.9, 0.95, 0.99]}
    variance_ratio: float = 0.85

    def check(self) -> None:
        require(0 < self.variance_ratio < 1, "variance_ratio must be between 0 and 1")

    def _mapped(self, h: Tensor) -> Tensor:
        return unit(h.double())

    def learn(self, training: Training) -> None:
        self.mean = torch.stack([self._mapped(chunk).sum(0) for chunk in training.chunks()]).sum(0)
        self.mean /= len(training.features)
        values, vectors = principal(scatter(self._mapped(chunk) - self.mean for chunk in training.chunks()))
        need(values[0] > 0, "the training features all have one direction")
        self.directions = vectors[:, : count_for_variance(values, self.variance_ratio)]
        need(self.directions.shape[1] < len(values), "that variance_ratio leaves no direction outside")

    def forward(self, features: Tensor) -> Tensor:
        f = self._mapped(features) - self.mean
        return (f.square().sum(1) - (f @ self.directions).square().sum(1)).clamp(min=0).sqrt()


@register_detector
class CoRP(CoP):
    """`cop` on random Fourier features of the direction."""

    name = "corp"
    sweep = {"variance_ratio": [0.5, 0.8, 0.95], "gamma": [0.5, 2.0, 3.0]}
    variance_ratio: float = 0.8
    gamma: float = 2.0
    n_features: int = 2048
    seed: int = 0

    def check(self) -> None:
        super().check()
        require(self.gamma > 0 and 2 <= self.n_features <= 16384, "gamma is positive; n_features is 2 to 16384")
        require(0 <= self.seed < 2**32, "seed cannot be negative")

    def _mapped(self, h: Tensor) -> Tensor:
        return torch.addmm(self.phases, unit(h.double()), self.waves.T).cos_() * math.sqrt(2 / self.n_features)

    def learn(self, training: Training) -> None:
        rng = np.random.RandomState(self.seed)
        device = training.features.device
        waves = math.sqrt(2 * self.gamma) * rng.normal(size=(self.n_features, training.features.shape[1]))
        self.waves = torch.as_tensor(waves, device=device)
        self.phases = torch.as_tensor(2 * math.pi * rng.rand(self.n_features), device=device)
        super().learn(training)
