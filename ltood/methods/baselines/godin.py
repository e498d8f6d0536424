"""Generalized ODIN (Hsu et al., 2020): cross-entropy on cosines over a learned divisor."""

from typing import Any

from torch import Tensor, nn

from ltood.data.loading.loaders import Batch
from ltood.methods.base import Method
from ltood.methods.losses import adjusted_cross_entropy


class GODIN(Method):
    name = "godin"
    head = "divided"
    own_detector = "godin"

    def __init__(self, prior_weight: float = 0.0, **kwargs: Any) -> None:
        """Decomposed confidence.

        Args:
            prior_weight: Weight of a log prior added to the logits; the source has none.
        """
        super().__init__(**kwargs)
        self.prior_weight = prior_weight

    def undecayed(self) -> list[nn.Parameter]:
        return list(self.classifier.head.linear.parameters())

    def loss(self, batch: Batch) -> Tensor:
        logits = self.classifier.head(self.embed(batch)[0])
        return adjusted_cross_entropy(logits, batch.labels, self.log_prior, self.prior_weight)
