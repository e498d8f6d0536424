"""Choosing and checking a downloaded model's preprocessing, from what its BatchNorms remember (see statistics.py)."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from ltood.checkpoints.batchnorm import resnet_layout, statistics
from ltood.checkpoints.batchnorm.statistics import EXACT, GOOD, LOOSE, Fit
from ltood.checkpoints.foreign.normalisations import COMMON, Normalisation
from ltood.checkpoints.foreign.reading import Basis, Reading, Request
from ltood.data.preprocessing import MAX_UNCROPPED, Preprocessing
from ltood.errors import InputError, require
from ltood.models import backbones
from ltood.models.classifier import Classifier

Images = Callable[[Preprocessing], Tensor] | Tensor | Sequence[Image.Image]
Ranking = list[tuple[Fit, str]]

# Gaps, as statistics.py defines them.
_SMALL_GAP = 0.3
_GROSS_GAP = 1.2  # the variances differ more than threefold
_STATED = "the stated one"


def settle(reading: Reading, request: Request, images: Images | None) -> dict[str, Any] | None:
    """Give the model its normalisation if it has none yet, check it, and return the evidence as plain values.

    Raises an InputError that says what to pass if the normalisation stays unknown, or if the stored statistics
    plainly contradict it, the stem or the shortcuts.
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
        best_view = {evidence["view"]: views[evidence["view"]]}
        evidence["summary"] += resnet_layout.settle_stem(classifier, layers, best_view, request)
        evidence["summary"] += resnet_layout.settle_shortcut(classifier, layers, best_view)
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
        found = f"fit '{rival}' (misfit {fits[rival].misfit:.2f})"
        step = "use" if _is_clear(ranking) else "give the one that it was trained with, such as"
        step += f" {_option(request, candidates[rival])}"
        if fits[rival].misfit > LOOSE:
            found = f"point to a std of about {np.mean(candidates[rival][1]):.2g}, but fit no common normalisation"
            step = f"give the one that it was trained with: {_option(request, None)}"
        raise InputError(
            f"its first BatchNorm's statistics contradict the normalisation {_values(stated)} (misfit "
            f"{fits[name].misfit:.2f} on the training images), and {found}. If you are sure of it, {keep}. "
            f"Otherwise {step}"
        )
    else:
        summary = _verdict(fits[name], ranking)
    table = [{"name": key, "misfit": round(fit.misfit, 3), "gap": round(fit.gap, 3)} for fit, key in ranking]
    return {"summary": summary, "normalisation": name, "view": fits[name].view, "ranking": table}


def _is_beyond_doubt(stated: Fit, size: int, basis: Basis) -> bool:
    """Whether a normalisation needs no comparing with the others, which takes long on large images."""
    is_plausible = stated.gap < _GROSS_GAP or basis is Basis.PUBLISHED
    return stated.misfit <= EXACT or (size > MAX_UNCROPPED and is_plausible)


def _is_clear(ranking: Ranking) -> bool:
    best, second = ranking[0][0].misfit, ranking[1][0].misfit
    if best <= GOOD:
        return second - best >= max(0.2, 0.15 * best)
    return best <= LOOSE and second >= 2 * best


def _commonest_near(ranking: Ranking) -> str | None:
    """On images that are only like the training's, similar normalisations cannot be told apart."""
    near = {name for fit, name in ranking if fit.is_near(_SMALL_GAP)}
    return next((name for name in COMMON if name in near), None)


def _contradicting(stated: Fit, ranking: Ranking, basis: Basis) -> str | None:
    """The rival that fits, or at least has the right variances, while the stated one is far off."""
    best, name = ranking[0]
    if basis is Basis.GUESS and best.misfit <= EXACT and stated.misfit >= best.misfit + 0.5:
        return name
    if best.misfit <= LOOSE and stated.is_far_behind(best):
        return name
    # On images of quite another kind, such as line drawings, a rival can come near by chance, but fits no better.
    is_gross = stated.gap >= _GROSS_GAP and stated.misfit >= 3 * best.misfit
    return _commonest_near(ranking) if is_gross and basis is not Basis.PUBLISHED else None


def _verdict(stated: Fit, ranking: Ranking) -> str:
    if len(ranking) > 1 and _is_clear(ranking) and ranking[0][0] != stated:
        return (
            f"The first BatchNorm's statistics are closer to {_listing(ranking, 1)} than to this normalisation "
            f"(misfit {stated.misfit:.2f}), but not by enough to rule it out"
        )
    if stated.misfit <= LOOSE:
        return f"The first BatchNorm's statistics fit this normalisation (misfit {stated.misfit:.2f})"
    return (
        f"The normalisation is unconfirmed: the first BatchNorm's statistics do not fit it (misfit "
        f"{stated.misfit:.2f}), so either they come from other images or it is wrong"
    )


def _question(ranking: Ranking, request: Request) -> str:
    best, name = ranking[0]
    found = f"no file records its normalisation. Its first BatchNorm's statistics rank {_listing(ranking, 3)}."
    if _is_clear(ranking):
        return f"{found} Take the first with --preprocessing auto, or with {_option(request, COMMON[name])}"
    if best.misfit > LOOSE:
        return (
            f"{found} None fits: it had another, or these are not its training images, or not at their size. "
            f"Give the one that it was trained with: {_option(request, None)}"
        )
    example = _option(request, COMMON[name])
    return f"{found} None is clearly ahead. Give the one that it was trained with, such as {example}"


def _listing(ranking: Ranking, count: int) -> str:
    return ", then ".join(f"'{name}' (misfit {fit.misfit:.2f})" for fit, name in ranking[:count])


def _values(normalisation: Normalisation) -> str:
    mean, std = (", ".join(f"{value:.4g}" for value in values) for values in normalisation)
    return f"mean: [{mean}], std: [{std}]"


def _option(request: Request, normalisation: Normalisation | None) -> str:
    """The option to paste, or with no normalisation to fill in, with the user's other values kept."""
    others = [
        f"{key}: {'null' if value is None else value}, "
        for key, value in request.overrides.items()
        if key not in ("mean", "std")
    ]
    values = _values(normalisation) if normalisation else "mean: [R, G, B], std: [R, G, B]"
    return f"--preprocessing '{{{''.join(others)}{values}}}'"
