"""Scores of the logits. They are the plain logits, with no prior added."""

import torch
from torch import Tensor

from ltood.detectors.base import Detector
from ltood.detectors.linalg import CHUNK, energy
from ltood.detectors.registry import register_detector
from ltood.detectors.training import Training
from ltood.errors import require


def max_softmax(logits: Tensor) -> Tensor:
    """Return the top probability in float64. float32 reaches 1 at a logit gap near 17, so confident images tie."""
    return 1 / (logits - logits.amax(1, keepdim=True)).exp_().sum(1, dtype=torch.float64)


@register_detector
class MSP(Detector):
    """Maximum softmax probability (Hendrycks and Gimpel, 2017)."""

    name = "msp"

    def forward(self, logits: Tensor) -> Tensor:
        return -max_softmax(logits)


@register_detector
class MaxLogit(Detector):
    """Minus the largest logit (Hendrycks et al., 2022)."""

    name = "max_logit"

    def forward(self, logits: Tensor) -> Tensor:
        return -logits.amax(1).double()


@register_detector
class Energy(Detector):
    """`-T logsumexp(logits / T)` (Liu et al., 2020)."""

    name = "energy"
    temperature: float = 1.0

    def check(self) -> None:
        require(self.temperature > 0, "temperature must be positive")

    def forward(self, logits: Tensor) -> Tensor:
        return self.temperature * energy(logits / self.temperature)


@register_detector
class GEN(Detector):
    """Generalised entropy of the `top_m` largest probabilities (Liu et al., 2023)."""

    name = "gen"
    sweep = {"gamma": (0.01, 0.1, 0.5, 1.0, 2.0), "top_m": (10, 100, 1000)}
    gamma: float = 0.1
    top_m: int = 100

    def check(self) -> None:
        require(self.gamma > 0 and self.top_m >= 1, "gamma and top_m must be positive")

    def forward(self, logits: Tensor) -> Tensor:
        # 1 - p rounds to 0 for a confident top class, so its term comes from the other classes' logits.
        largest, top = logits.max(1, keepdim=True)
        others = (logits - largest).scatter_(1, top, -torch.inf)
        log_odds = others.logsumexp(1, keepdim=True)  # of all the others against the top class
        log_total = log_odds.exp().log1p()
        log_p = others.sub_(log_total)
        logs = (log_p + (1 - log_p.exp()).log_()).scatter_(1, top, log_odds - 2 * log_total)
        if self.top_m < logits.shape[1]:
            logs = logs.gather(1, logits.topk(self.top_m, sorted=False).indices)
        return logs.mul_(self.gamma).logsumexp(1).double().exp()


@register_detector
class GradNorm(Detector):
    """The L1 norm of the head's gradient of KL(uniform, p), in closed form (Huang et al., 2021)."""

    name = "gradnorm"
    needs_head = True

    def forward(self, features: Tensor, logits: Tensor) -> Tensor:
        p = logits.double().softmax(1)
        return -(p - 1 / p.shape[1]).abs().sum(1) * torch.linalg.vector_norm(features, 1, dim=1)


@register_detector
class Native(Detector):
    """The score that a method's own head gives: EAT's abstention, COCL's outlier class, PATT's calibration."""

    name = "native"

    def forward(self, outlier_score: Tensor) -> Tensor:
        return outlier_score.double()


@register_detector
class ClassEnergy(Detector):
    """The energy, with each class's exponential divided by its class-balanced sum over the training images.

    It is AdaptOD's score (Miao et al., 2024), with those images in place of the test batch.
    """

    name = "class_energy"

    def learn(self, training: Training) -> None:
        log_sizes = training.labels.bincount()[training.labels, None].double().log()
        chunks = zip(training.logits.split(CHUNK), log_sizes.split(CHUNK), strict=True)
        self.log_totals = torch.stack([(logits - sizes).logsumexp(0) for logits, sizes in chunks]).logsumexp(0)

    def forward(self, logits: Tensor) -> Tensor:
        return -(logits.double() - self.log_totals).logsumexp(1)


@register_detector
class KLMatching(Detector):
    """The least `KL(p, t_c)` over the classes (Hendrycks et al., 2022).

    `t_c` is the mean softmax of the training images that are predicted as class c. A class that is never predicted
    has no template.
    """

    name = "kl_matching"

    def learn(self, training: Training) -> None:
        logits = training.logits
        _, index, counts = logits.argmax(1).unique(return_inverse=True, return_counts=True)
        sums = logits.new_zeros(len(counts), logits.shape[1], dtype=torch.float64)
        for chunk, rows in zip(logits.split(CHUNK), index.split(CHUNK), strict=True):
            sums.index_add_(0, rows, chunk.double().softmax(1))
        self.log_templates = _log(sums / counts[:, None])

    def forward(self, logits: Tensor) -> Tensor:
        p = logits.double().softmax(1)
        return (p * _log(p)).sum(1) - (p @ self.log_templates.T).amax(1)


def _log(probabilities: Tensor) -> Tensor:
    return probabilities.clamp(min=1e-30).log()
