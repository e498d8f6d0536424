"""How well a BatchNorm's stored statistics fit the training images under a given preprocessing.

A BatchNorm stores the mean m and variance v of its input over the last batches of the training. For image i, let y
be that input, standardised as (x - m) / sqrt(v), and let t_i hold each channel's mean of y and its mean of y^2 - 1.
Under the true preprocessing the t_i average to zero over the images that the network was trained on. The images at
hand may be another mix, say long-tailed where the training was balanced, so the average t is measured against the
way in which images differ from one another:

    misfit = t' (cov(t_i) + r I)^-1 t + (gap / 0.26)^2

`gap` is the median over channels of |log(variance / v)|. Another mix of the images moves t along directions in which
they vary, which costs little; another normalisation moves it off them.
"""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ltood.checkpoints.foreign.reading import Normalisation
from ltood.data.preprocessing import MAX_UNCROPPED
from ltood.models.midlevel import inspecting

_RIDGE = 0.03**2 / 32  # for each entry of t, so that wide and narrow layers have one scale
_GAP_UNIT = 0.26
_MIXUP_HANDICAP = 0.3  # few recipes use mixup, and its lower contrast looks like a larger std
_HOPELESS_GAP = 1.5  # on plain images; no other view makes up for that
_PIXELS_AT_ONCE = 2**15
_MAX_PIXELS = 2**22
MIN_IMAGES = 32

# Misfits.
EXACT = 0.5  # as close as a plain recipe on the same images comes
GOOD = 2.0  # as close as a recipe with strong augmentation comes
LOOSE = 6.0  # past this the images are not those of the training, or the statistics are not from a training


@dataclass(frozen=True, order=True)
class Fit:
    """How well a BatchNorm's statistics fit some images.

    Under the true preprocessing and on the training images, `misfit` is below about 2, and `gap` about 0.1. On other
    images of the same kind, or after much augmentation, `misfit` tells little, but `gap` stays below about 0.4.
    """

    misfit: float
    view: str  # how the images were altered for the least misfit
    gap: float  # the least under any view
    correlation: float  # over the channels, of log variance with log v; near 0 if v is not from a training

    def is_near(self, gap: float) -> bool:
        """Return whether the variances agree within `gap`, channel by channel and not merely on average."""
        return self.gap <= gap and self.correlation >= 0.7

    def is_far_behind(self, rival: "Fit") -> bool:
        return self.misfit >= 4 + 8 * rival.misfit


class _Reached(Exception):
    """Ends a forward pass at the layer of interest."""


def _input_of(layer: nn.Module, backbone: nn.Module, x: Tensor) -> Tensor:
    found = []

    def stop(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        found.append(inputs[0])
        raise _Reached

    with layer.register_forward_pre_hook(stop), suppress(_Reached):
        backbone(x.contiguous(memory_format=torch.channels_last))
    return found[0]


def batch_norms(backbone: nn.Module, size: int) -> list[nn.BatchNorm2d]:
    """Return the BatchNorms in the order in which they run; none if the first has never seen an image."""
    order: list[nn.BatchNorm2d] = []
    with ExitStack() as hooks, inspecting(backbone):
        for module in backbone.modules():
            if isinstance(module, nn.BatchNorm2d) and module.running_var is not None:
                hooks.enter_context(module.register_forward_pre_hook(lambda _, __, layer=module: order.append(layer)))
        backbone(torch.zeros(1, 3, size, size))
    return order if order and bool((order[0].get_buffer("running_var") != 1).any()) else []


def training_views(images: Tensor) -> dict[str, Tensor]:
    """Return uint8 images (N, 3, S, S) as the common recipes show them to a network, in [0, 1]."""
    size = images.shape[-1]
    count = min(len(images), max(2 * MIN_IMAGES, _MAX_PIXELS // size**2))
    plain = images[torch.linspace(0, len(images) - 1, count).long()].float() / 255
    generator = torch.Generator().manual_seed(0)
    cropped = _resized_crops(plain, generator)
    views = {"plain": plain, "random resized crops": cropped}
    if size <= MAX_UNCROPPED:
        cropped = views["shifted with a black border"] = _shifted(plain, "constant", generator)
        views["shifted with a mirrored border"] = _shifted(plain, "reflect", generator)
    shares = torch.rand(count, 1, 1, 1, generator=generator)
    views["mixup"] = torch.lerp(cropped, cropped[torch.randperm(count, generator=generator)], shares)
    return views


def _resized_crops(images: Tensor, generator: torch.Generator) -> Tensor:
    sides = (0.08 + 0.92 * torch.rand(len(images), 1, 1, generator=generator)).sqrt()
    centres = (1 - sides) * (2 * torch.rand(len(images), 2, 1, generator=generator) - 1)
    grid = F.affine_grid(torch.cat([sides * torch.eye(2), centres], 2), list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def _shifted(images: Tensor, border: str, generator: torch.Generator) -> Tensor:
    size = images.shape[-1]
    reach = min(4, size // 4)
    padded = F.pad(images, [reach] * 4, border)
    corners = torch.randint(2 * reach + 1, (len(images), 2), generator=generator).tolist()
    return torch.stack([image[:, y : y + size, x : x + size] for image, (y, x) in zip(padded, corners, strict=True)])


def best_fit(backbone: nn.Module, layer: nn.BatchNorm2d, views: dict[str, Tensor], normalisation: Normalisation) -> Fit:
    """Return the fit under whichever view suits this normalisation best."""
    mean, std = (torch.tensor(values)[:, None, None] for values in normalisation)
    fits = []
    with inspecting(backbone):
        for view, images in views.items():
            fits.append(_fit(layer, images, lambda x: _input_of(layer, backbone, (x - mean) / std), view))
            if fits[0].gap > _HOPELESS_GAP:
                break
    return replace(min(fits), gap=min(fit.gap for fit in fits))


def _fit(layer: nn.BatchNorm2d, images: Tensor, run: Callable[[Tensor], Tensor], view: str) -> Fit:
    stored_mean, stored_variance = layer.get_buffer("running_mean"), layer.get_buffer("running_var").double()
    live = stored_variance > 1e-4 * stored_variance.max()  # weight decay empties some filters
    rows = []
    for batch in images.split(max(1, _PIXELS_AT_ONCE // images.shape[-1] ** 2)):
        centred = run(batch).permute(0, 2, 3, 1).flatten(1, 2) - stored_mean
        rows.append(torch.stack([centred.mean(1), centred.square_().mean(1)], 1))
    moments = torch.cat(rows).double()[:, :, live]
    first = moments[:, 0] / stored_variance[live].sqrt()
    second = moments[:, 1] / stored_variance[live]
    per_image = torch.cat([first, second - 1], 1)
    if not (live.any() and per_image.isfinite().all() and stored_mean.isfinite().all()):
        return Fit(1e9, view, gap=99.0, correlation=0.0)
    average, length = per_image.mean(0), per_image.shape[1]
    covariance = per_image.T.cov() + _RIDGE * length * torch.eye(length)
    variance = (second.mean(0) - first.mean(0).square()).clamp(min=1e-12)
    gap = float(variance.log().abs().quantile(0.5))
    misfit = float(average @ torch.linalg.solve(covariance, average)) + (gap / _GAP_UNIT) ** 2
    if view == "mixup":
        misfit += _MIXUP_HANDICAP
    logs = torch.stack([variance * stored_variance[live], stored_variance[live]]).log()
    return Fit(misfit, view, gap, float(logs.corrcoef()[0, 1].nan_to_num()))
