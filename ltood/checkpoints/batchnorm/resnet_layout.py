"""The parts of a ResNet that have no weights, and so no keys: its max-pool and its zero-padding shortcuts.

The BatchNorm after each remembers what it did (see statistics.py). The functions here correct the model or raise an
InputError, and return what they found as the end of a sentence.
"""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from ltood.checkpoints.batchnorm import statistics
from ltood.checkpoints.batchnorm.statistics import GOOD, LOOSE, Fit
from ltood.checkpoints.foreign.last_layer import OWN_NETWORK
from ltood.checkpoints.foreign.reading import Request
from ltood.errors import require
from ltood.models import backbones
from ltood.models.classifier import Classifier
from ltood.models.networks import NETWORKS, SHORTCUTS, PaddedShortcut

_OTHER_STEM = {"default": "unpooled", "unpooled": "default", "cifar": "cifar_pooled", "cifar_pooled": "cifar"}
_NEAR_GAP = 0.5
_SHORTCUT_IMAGES = 250


def settle_stem(
    classifier: Classifier, layers: list[nn.BatchNorm2d], views: dict[str, Tensor], request: Request
) -> str:
    """A ResNet's keys do not show whether a max-pool follows its first convolution, but the next BatchNorm does."""
    backbone: Any = classifier.backbone
    architecture = classifier.architecture
    if architecture is None or not (hasattr(backbone, "maxpool") and hasattr(backbone, "layer1")):
        return ""
    layer = next((layer for layer in layers if layer in set(backbone.layer1.modules())), None)
    if layer is None:
        return ""
    normalisation = (classifier.preprocessing.mean, classifier.preprocessing.std)
    stated = statistics.best_fit(backbone, layer, views, normalisation)
    if stated.misfit <= GOOD:
        return ""
    own = backbone.maxpool
    had_pool = not isinstance(own, nn.Identity)
    backbones.set_max_pool(backbone, architecture.backbone, not had_pool)
    other = statistics.best_fit(backbone, layer, views, normalisation)
    if not (other.is_near(_NEAR_GAP) and stated.is_far_behind(other)):
        backbone.maxpool = own
        return ""
    stem = _OTHER_STEM[architecture.stem if had_pool or architecture.stem != "default" else "cifar"]
    found = f"{'no' if had_pool else 'a'} max-pool after its first convolution"
    require(
        request.auto and request.stem is None,
        f"its stored statistics show that it was trained with {found} (misfit {other.misfit:.2f}, against "
        f"{stated.misfit:.2f} as it was read). Use --stem {stem}",
    )
    classifier.architecture = replace(architecture, stem=stem)
    return f", and the next one's show {found}"


def settle_shortcut(classifier: Classifier, layers: list[nn.BatchNorm2d], views: dict[str, Tensor]) -> str:
    """Take another of the `SHORTCUTS` if the BatchNorm after the first shortcut plainly fits that one."""
    backbone = classifier.backbone
    architecture = classifier.architecture
    if architecture is None or architecture.backbone not in NETWORKS or "shortcut" in architecture.backbone_args:
        return ""
    blocks: list[Any] = [
        block for block in backbone.modules() if isinstance(getattr(block, "downsample", None), PaddedShortcut)
    ]
    own = set(blocks[0].modules()) if blocks else set()
    last = max((index for index, layer in enumerate(layers) if layer in own), default=len(layers))
    if last + 1 >= len(layers):
        return ""
    normalisation = (classifier.preprocessing.mean, classifier.preprocessing.std)
    views = {view: images[:: max(1, len(images) // _SHORTCUT_IMAGES)] for view, images in views.items()}

    def set_kind(kind: str) -> None:
        for block in blocks:
            block.downsample.kind = kind

    def fit_with(kind: str) -> Fit:
        set_kind(kind)
        return statistics.best_fit(backbone, layers[last + 1], views, normalisation)

    usual = SHORTCUTS[0]
    stated = fit_with(usual)
    if stated.misfit <= GOOD:
        return ""
    (best, kind), (second, _), *_ = sorted([(stated, usual), *((fit_with(kind), kind) for kind in SHORTCUTS[1:])])
    set_kind(usual)
    before = statistics.best_fit(backbone, layers[last], views, normalisation)
    has_rival = best.is_near(_NEAR_GAP) and stated.is_far_behind(best)
    has_rival = has_rival or (best.misfit <= GOOD and stated.misfit >= 3 * best.misfit)
    none_fits = before.misfit <= LOOSE and best.is_far_behind(before)
    if not (has_rival or none_fits):
        return ""
    require(
        not none_fits and second.misfit >= 2 * best.misfit,
        f"its stored statistics contradict the usual zero-padding shortcut (misfit {stated.misfit:.2f} after it, and "
        f"{before.misfit:.2f} before it), and do not single out another. {OWN_NETWORK}",
    )
    set_kind(kind)
    classifier.architecture = replace(architecture, backbone_args=architecture.backbone_args | {"shortcut": kind})
    return f", and later ones show the shortcut '{kind}' (misfit {best.misfit:.2f}, against {stated.misfit:.2f})"
