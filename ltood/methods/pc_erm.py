"""PC-ERM: cross-entropy with logit adjustment (Menon et al., 2021)."""

from typing import Any

from torch import Tensor

from ltood.data.loading.loaders import Batch
from ltood.errors import require
from ltood.methods.base import Method
from ltood.methods.losses import adjusted_cross_entropy


class PCERM(Method):
    name = "pc_erm"

    def __init__(self, tau: float = 1.0, label_smoothing: float = 0.0, **kwargs: Any) -> None:
        """Prior-corrected empirical risk minimisation.

        Args:
            tau: Weight of the log prior in the loss; 0 is plain ERM.
            label_smoothing: Share of the loss that pulls the plain logits towards uniform.
        """
        super().__init__(**kwargs)
        require(0 <= label_smoothing < 1, "model.label_smoothing must be at least 0 and below 1")
        self.tau = tau
        self.label_smoothing = label_smoothing

    @property
    def title(self) -> str:
        return self.name if self.tau else "erm"

    def loss(self, batch: Batch) -> Tensor:
        logits = self.classifier.head(self.embed(batch)[0])
        return adjusted_cross_entropy(logits, batch.labels, self.log_prior, self.tau, self.label_smoothing)
