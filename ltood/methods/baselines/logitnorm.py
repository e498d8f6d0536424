"""LogitNorm (Wei et al., 2022): cross-entropy on logits of constant length."""

from typing import Any

from torch import Tensor

from ltood.data.loading.loaders import Batch
from ltood.methods.base import Method
from ltood.methods.losses import adjusted_cross_entropy, full_precision


@full_precision
def logitnorm_loss(logits: Tensor, labels: Tensor, temperature: float, log_prior: Tensor, tau: float) -> Tensor:
    normalised = logits / (temperature * (logits.norm(dim=1, keepdim=True) + 1e-7))
    return adjusted_cross_entropy(normalised, labels, log_prior, tau)


class LogitNorm(Method):
    name = "logitnorm"
    own_detector = "msp"

    def __init__(self, temperature: float = 0.04, prior_weight: float = 0.0, **kwargs: Any) -> None:
        """Logit normalisation.

        Args:
            temperature: The logits are scaled to a length of 1 over this.
            prior_weight: Weight of a log prior added after that; the source has none.
        """
        super().__init__(**kwargs)
        self.temperature = temperature
        self.prior_weight = prior_weight

    def loss(self, batch: Batch) -> Tensor:
        logits = self.classifier.head(self.embed(batch)[0])
        return logitnorm_loss(logits, batch.labels, self.temperature, self.log_prior, self.prior_weight)
