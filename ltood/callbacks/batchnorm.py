"""BatchNorm statistics over all devices, for timm's models too."""

import timm.layers
from lightning.pytorch.plugins import TorchSyncBatchNorm
from torch import nn


class SyncBatchNorm(TorchSyncBatchNorm):
    """A Trainer plug-in in place of `sync_batchnorm=True`, which `ltood train` uses by itself.

    Many timm models keep each activation inside its BatchNorm layer. torch's converter drops it, and timm's keeps it.
    """

    def apply(self, model: nn.Module) -> nn.Module:
        return timm.layers.convert_sync_batchnorm(model)

    def revert(self, model: nn.Module) -> nn.Module:
        """Lightning's way back would drop the activations too. In eval mode these layers need no other device."""
        return model
