"""Choosing and checking a downloaded model's preprocessing, from what its BatchNorms remember (see statistics.py)."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from ltood.errors import InputError, require
from ltood.models import backbones, statistics
from ltood.models.classifier import Classifier
from ltood.models.normalisations import COMMON, Normalisation
from ltood.models.reading import Basis, Reading, Request
from ltood.models.statistics import Fit
from ltood.preprocessing import MAX_UNCROPPED, Preprocessing

Images = Callable[[Preprocessing], Tensor] | Tensor | Sequence[Image.Image]
Ranking = list[tuple[Fit, str]]

# Misfits, as statistics.py defines them.
_EXACT = 0.5  # as close as a plain recipe on the same images comes
_GOOD = 2.0  # as close as a recipe with strong augmentation comes
_LOOSE = 6.0  # past this the images are not those of the training, or the statistics are not from a training
# Gaps, likewise.
_SMALL_GAP = 0.3
_GROSS_GAP = 1.2  # the variances differ more than threefold
_STATED = "the stated one"
_OTHER_STEM = {"default": "unpooled", "unpooled": "default", "cifar": "cifar_pooled", "cifar_pooled": "cifar"}


def settle(reading: Reading, request: Request, images: Images | None) -> dict[str, Any] | None:
    """Give the model its normalisation if it has none yet, check it, and return the evidence as plain values.

    Raises an InputError that says what to pass if the normalisation stays unknown, or if the stored statistics
    plainly contradict it or the stem.
    """
    classifier = reading.classifier
    basis = Basis.STATED if request.states_normalisation else reading.basis
    size = classifier.preprocessing.size
    layers = statistics.batch_norms(classifier.backbone, size)
    is_needed = basis is Basis.NONE or request.auto or request.check
    if reading.size_is_assumed and "size" not in request.overrides:
        _require_small_images(reading, images)
    pixels = _crop(images, classifier.preprocessing) if images is not None and layers and is_needed else None
    if pixels is None or len(pixels) < statistics.MIN_IMAGES:
        if basis is Basis.NONE:
            cause = f"that takes at least {statistics.MIN_IMAGES} training images (in Python, `images`)"
            raise InputError(
                "no file records its normalisation, and ltood cannot work it out: "
                f"{cause if layers else 'it has no trained BatchNorm'}. Give the one that it was trained with, "
                f"such as {_option(request, COMMON['ImageNet'])}"
            )
        return None
    views = statistics.training_views(pixels)
    evidence = _settle_normalisation(classifier, layers[0], views, basis, request)
    if request.check:
        evidence["summary"] += _settle_stem(classifier, layers, {evidence["view"]: views[evidence["view"]]}, request)
    return evidence | {"summary": f"{evidence['summary']}.", "images": len(views["plain"])}


def _crop(images: Images, preprocessing: Preprocessing) -> Tensor:
    if callable(images):
        images = images(preprocessing)
    if not isinstance(images, Tensor):
        chosen = np.unique(np.linspace(0, len(images) - 1, min(len(images), 1000)).astype(int))
        require(len(chosen), "images is empty")
        images = torch.from_numpy(np.stack([preprocessing.crop(images[i]) for i in chosen])).permute(0, 3, 1, 2)
    size = preprocessing.size
    require(
        images.dtype == torch.uint8 and images.shape[1:] == (3, size, size),
        f"images must be uint8 (N, 3, {size}, {size}), not {images.dtype} {tuple(images.shape)}",
    )
    return images.cpu()


def _require_small_images(reading: Reading, images: Images | None) -> None:
    """Nothing but the data says that a network of no known project takes 32 pixels."""
    architecture = reading.classifier.architecture
    is_built_for_32 = architecture is not None and backbones.POSITION not in architecture.backbone_args
    if images is None:
        is_small = is_built_for_32
    elif isinstance(images, Tensor):
        is_small = images.shape[-1] == 32
    else:
        # Enlarged without smoothing, a small image repeats its columns.
        enlarged = _crop(images, Preprocessing(64, interpolation="nearest", squash=True))
        columns = 1 + int((enlarged[..., 1:] != enlarged[..., :-1]).flatten(0, 2).any(0).sum())
        is_small = columns <= 32 if is_built_for_32 else columns == 32
    require(
        is_small,
        "no file records the size of its images. Give the one that it was trained at, with the other preprocessing: "
        "--preprocessing '{size: 32, mean: auto}', or {size: 224, resize: 256, mean: [...], std: [...]}",
    )


def _settle_normalisation(
    classifier: Classifier, layer: nn.BatchNorm2d, views: dict[str, Tensor], basis: Basis, request: Request
) -> dict[str, Any]:
    preprocessing = classifier.preprocessing
    stated = (preprocessing.mean, preprocessing.std)
    candidates = dict(COMMON)
    name = None
    fits = {}
    if basis is not Basis.NONE:
        name = next((key for key, common in COMMON.items() if np.allclose(common, stated, atol=0.003)), _STATED)
        candidates[name] = stated
        fits[name] = statistics.best_fit(classifier.backbone, layer, views, stated)
    may_choose = request.auto and basis not in (Basis.STATED, Basis.PUBLISHED)
    if name is None or may_choose or not _is_beyond_doubt(fits[name], preprocessing.size, basis):
        for key in candidates.keys() - fits.keys():
            fits[key] = statistics.best_fit(classifier.backbone, layer, views, candidates[key])
    ranking = sorted((fit, key) for key, fit in fits.items())

    if may_choose and _is_clear(ranking):
        name = ranking[0][1]
        mean, std = candidates[name]
        classifier.set_preprocessing(replace(preprocessing, mean=mean, std=std))
        summary = f"The normalisation is chosen from the first BatchNorm's statistics, which fit {_listing(ranking, 2)}"
    elif name is None:
        raise InputError(_question(ranking, request))
    elif request.check and (rival := _contradicting(fits[name], ranking, basis)):
        keep = "name the project with --format" if basis is Basis.GUESS else "add `check: false` to --preprocessing"
        raise InputError(
            f"its first BatchNorm's statistics contradict the normalisation {_values(stated)} (misfit "
            f"{fits[name].misfit:.2f} on the training images), and fit '{rival}' (misfit {fits[rival].misfit:.2f}). "
            f"If you are sure of the first, {keep}. Otherwise use {_option(request, candidates[rival])}"
        )
    else:
        summary = _verdict(fits[name], ranking)
    table = [{"name": key, "misfit": round(fit.misfit, 3), "gap": round(fit.gap, 3)} for fit, key in ranking]
    return {"summary": summary, "normalisation": name, "view": fits[name].view, "ranking": table}


def _is_beyond_doubt(stated: Fit, size: int, basis: Basis) -> bool:
    """Whether a normalisation needs no comparing with the others, which takes long on large images."""
    is_plausible = stated.gap < _GROSS_GAP or basis is Basis.PUBLISHED
    return stated.misfit <= _EXACT or (size > MAX_UNCROPPED and is_plausible)


def _is_clear(ranking: Ranking) -> bool:
    best, second = ranking[0][0].misfit, ranking[1][0].misfit
    if best <= _GOOD:
        return second - best >= max(0.2, 0.15 * best)
    return best <= _LOOSE and second >= 2 * best


def _commonest_near(ranking: Ranking) -> str | None:
    """On images that are only like the training's, similar normalisations cannot be told apart."""
    near = {name for fit, name in ranking if fit.is_near(_SMALL_GAP)}
    return next((name for name in COMMON if name in near), None)


def _contradicting(stated: Fit, ranking: Ranking, basis: Basis) -> str | None:
    """The rival that fits while the stated one does not. A model that last saw other images, or none, fits neither."""
    best, name = ranking[0]
    if basis is Basis.GUESS and best.misfit <= _EXACT and stated.misfit >= best.misfit + 0.5:
        return name
    if best.misfit <= _LOOSE and _is_far_behind(stated, best):
        return name
    # On images of quite another kind, such as line drawings, a rival can come near by chance, but fits no better.
    is_gross = stated.gap >= _GROSS_GAP and stated.misfit >= 3 * best.misfit
    return _commonest_near(ranking) if is_gross and basis is not Basis.PUBLISHED else None


def _is_far_behind(fit: Fit, rival: Fit) -> bool:
    return fit.misfit >= 4 + 8 * rival.misfit


def _verdict(stated: Fit, ranking: Ranking) -> str:
    if len(ranking) > 1 and _is_clear(ranking) and ranking[0][0] != stated:
        return (
            f"The first BatchNorm's statistics do not rule out this normalisation (misfit {stated.misfit:.2f}), "
            f"though they are closer to {_listing(ranking, 1)}"
        )
    if stated.misfit <= _LOOSE:
        return f"The first BatchNorm's statistics fit this normalisation (misfit {stated.misfit:.2f})"
    if stated.is_near(_SMALL_GAP):
        return "The first BatchNorm's statistics roughly agree with this normalisation"
    return "The first BatchNorm's statistics do not come from these images, so the normalisation is unchecked"


def _question(ranking: Ranking, request: Request) -> str:
    best, name = ranking[0]
    found = f"no file records its normalisation. Its first BatchNorm's statistics rank {_listing(ranking, 3)}."
    if _is_clear(ranking):
        return f"{found} Take the first with --preprocessing auto, or with {_option(request, COMMON[name])}"
    doubt = "None is clearly ahead."
    if best.misfit > _LOOSE:
        doubt = "None fits well, so these may not be its training images, or not at their size."
        name = _commonest_near(ranking) or name
    return f"{found} {doubt} Give the one that it was trained with, such as {_option(request, COMMON[name])}"


def _listing(ranking: Ranking, count: int) -> str:
    return ", then ".join(f"'{name}' (misfit {fit.misfit:.2f})" for fit, name in ranking[:count])


def _values(normalisation: Normalisation) -> str:
    mean, std = (", ".join(f"{value:.4g}" for value in values) for values in normalisation)
    return f"mean: [{mean}], std: [{std}]"


def _option(request: Request, normalisation: Normalisation) -> str:
    """The option to paste, with the user's other values kept."""
    others = [
        f"{key}: {'null' if value is None else value}, "
        for key, value in request.overrides.items()
        if key not in ("mean", "std")
    ]
    return f"--preprocessing '{{{''.join(others)}{_values(normalisation)}}}'"


def _settle_stem(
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
    if stated.misfit <= _GOOD:
        return ""
    own = backbone.maxpool
    had_pool = not isinstance(own, nn.Identity)
    backbones.set_max_pool(backbone, architecture.backbone, not had_pool)
    other = statistics.best_fit(backbone, layer, views, normalisation)
    if not (other.is_near(0.5) and _is_far_behind(stated, other)):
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
