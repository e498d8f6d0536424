"""Outlier Exposure (Hendrycks et al., 2019), in its long-tailed form: PASCL's first stage less its contrast."""

from typing import Any

from torch import Tensor
from torch.nn import functional as F

from ltood.data.loading.loaders import Batch
from ltood.methods.base import ExposedMethod
from ltood.methods.losses import uniformity
from ltood.methods.stages import Stage


def oe_loss(logits: Tensor, labels: Tensor, aux_logits: Tensor | None, weight: float = 0.5) -> Tensor:
    loss = F.cross_entropy(logits, labels)
    return loss if aux_logits is None else loss + weight * uniformity(aux_logits)


class OE(ExposedMethod):
    name = "oe"
    own_detector = "msp"

    def __init__(self, aux_weight: float = 0.5, **kwargs: Any) -> None:
        """Uniform predictions on auxiliary outliers.

        Args:
            aux_weight: Weight of the outlier term.
        """
        super().__init__(**kwargs)
        self.aux_weight = aux_weight

    def stages(self) -> list[Stage]:
        return [Stage(needs=self.exposed(views=2, outliers=1))]

    def exposure_loss(self, features: Tensor, labels: Tensor, aux: Tensor | None) -> Tensor:
        head = self.classifier.head
        return oe_loss(head(features), labels, None if aux is None else head(aux), self.aux_weight)

    def loss(self, batch: Batch) -> Tensor:
        features, aux = self.embed(batch)
        return self.exposure_loss(features, batch.labels.repeat(2), aux)
