"""An epoch's mean loss, and the check that a training has not diverged."""

import math

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from ltood.errors import require


class EpochLoss:
    """Sums the steps' losses on the device, so that no step waits for it. The sum survives a resume."""

    def __init__(self, module: LightningModule) -> None:
        self._module = module
        self._sum: Tensor | float = 0.0
        self._steps = 0
        self._rate: float | None = None  # of the last step

    def add(self, loss: Tensor) -> None:
        self._sum = self._sum + loss.detach().float()
        self._steps += 1
        self._rate = self._present_rate()

    def _present_rate(self) -> float:
        return self._module.trainer.optimizers[0].param_groups[0]["lr"]

    def _mean(self) -> float:
        """Return the mean so far, over all devices. It raises if the training has diverged, on every device alike."""
        module = self._module
        are_finite = torch.stack([parameter.detach().sum() for parameter in module.parameters()]).isfinite().all()
        own = torch.where(are_finite, self._sum / max(self._steps, 1), torch.nan)
        loss = float(module.trainer.strategy.reduce(own))
        require(
            math.isfinite(loss),
            f"The loss became NaN or infinite in epoch {module.current_epoch + 1}, so training stopped. "
            "Try a lower model.optimizer.lr, in a new output folder.",
        )
        return loss

    def end_epoch(self) -> dict[str, float]:
        """Return the epoch's values for the curves, and start again. A run that resumed at its very end has none."""
        if not self._steps:
            return {}
        point = {"train/loss": self._mean(), "train/lr": self._present_rate() if self._rate is None else self._rate}
        self._sum, self._steps = 0.0, 0
        return point

    def state(self) -> list[float]:
        return [self._mean() * self._steps, self._steps]

    def restore(self, total: float, steps: int) -> None:
        self._sum, self._steps = float(total), steps
