"""Choosing and checking what a state dict does not record: the normalisation, and a ResNet's parts without weights.

Each candidate gets a misfit from the first BatchNorm that it affects (see statistics.py).
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from ltood.checkpoints.batchnorm import statistics
from ltood.checkpoints.batchnorm.statistics import EXACT, GOOD, LOOSE, Fit
from ltood.checkpoints.foreign.last_layer import OWN_NETWORK
from ltood.checkpoints.foreign.reading import COMMON, Basis, LoadOptions, Normalisation, Reading
from ltood.data.preprocessing import MAX_UNCROPPED, Preprocessing
from ltood.errors import InputError, require
from ltood.models import backbones
from ltood.models.classifier import Classifier
from ltood.models.networks import SHORTCUTS, PaddedShortcut

Images = Callable[[Preprocessing], Tensor] | Tensor | Sequence[Image.Image]
Ranking = list[tuple[Fit, str]]  # the best first

_GREY = {"MNIST": ((0.1307,) * 3, (0.3081,) * 3)} | {
    name: values for name, values in COMMON.items() if all(len(set(channels)) == 1 for channels in values)
}
_SAY_SHORTCUT = (
    "its shortcuts have no weights, and neither its keys nor its stored statistics show their kind. Give one of "
    f"{', '.join(SHORTCUTS)}, as with --network_args '{{shortcut: centred}}'. If it has others: {OWN_NETWORK}"
)
_GROSS_GAP = 1.2  # the variances differ more than threefold
_OTHER_STEM = {"default": "unpooled", "unpooled": "default", "cifar": "cifar_pooled", "cifar_pooled": "cifar"}


def settle(reading: Reading, asked: LoadOptions, images: Images | None) -> dict[str, object] | None:
    """Give the model its normalisation if it has none yet, check it, and return the evidence as plain values.

    Raises an InputError that says what to pass if the normalisation stays unknown, or if the stored statistics
    plainly contradict it, the stem or the shortcuts.
    """
    model = reading.classifier
    basis = Basis.STATED if asked.states_normalisation else reading.basis
    layers = statistics.batch_norms(model.backbone, model.preprocessing.size)
    is_needed = basis is Basis.NONE or asked.auto or asked.check
    if reading.size_is_assumed and "size" not in asked.overrides:
        _require_small_images(reading, images)
    pixels = _crop(images, model.preprocessing) if images is not None and layers and is_needed else None
    if pixels is None or len(pixels) < statistics.MIN_IMAGES:
        cause = f"that takes at least {statistics.MIN_IMAGES} training images (in Python, `images`)"
        require(
            basis is not Basis.NONE,
            "no file records its normalisation, and ltood cannot work it out: "
            f"{cause if layers else 'it has no trained BatchNorm'}. Give the one that it was trained with, "
            f"such as {_option(asked, next(iter(_common(model).values())))}",
        )
        require(not reading.needs_shortcut, _SAY_SHORTCUT)
        return None
    views = statistics.training_views(pixels)
    name, ranking = _settle_normalisation(model, layers[0], views, basis, asked)
    fit = next(fit for fit, key in ranking if key == name)
    summary = f"The normalisation is {name} (misfit {fit.misfit:.2f})"
    if fit.misfit > LOOSE:
        summary += ", which is unconfirmed: it is wrong, or the stored statistics come from other images"
    elif len(ranking) > 1:
        summary += f"; the first BatchNorm's statistics rank {_listing(ranking[:2])}"
    if asked.check:
        summary += _settle_stem(model, layers, views[fit.view], asked)
    if "shortcut" not in asked.network_args and (asked.check or reading.needs_shortcut):
        summary += _settle_shortcut(model, layers, views[fit.view], reading.needs_shortcut)
    table = [{"name": key, "misfit": round(fit.misfit, 3), "gap": round(fit.gap, 3)} for fit, key in ranking]
    return {
        "summary": f"{summary}.",
        "normalisation": name,
        "view": fit.view,
        "ranking": table,
        "images": len(views["plain"]),
    }


def _common(model: Classifier) -> dict[str, Normalisation]:
    """Return the normalisations that a model may have been trained with, the likeliest first."""
    return _GREY if getattr(model.backbone, "grey", False) else COMMON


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
    """Refuse to assume 32 pixels for a network of no known project, unless the images have that size."""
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
    model: Classifier, layer: nn.BatchNorm2d, views: dict[str, Tensor], basis: Basis, asked: LoadOptions
) -> tuple[str, Ranking]:
    """Choose the normalisation or check it, and return its name with the ranking."""
    stated = (model.preprocessing.mean, model.preprocessing.std)
    common = _common(model)
    name = next((key for key, values in common.items() if np.allclose(values, stated, atol=0.003)), "the stated one")
    candidates = common | {name: stated}
    if basis is Basis.NONE:  # the model's own values are then mere defaults
        name, candidates = next(iter(common)), common
    fit = statistics.best_fit(model.backbone, layer, views, candidates[name])
    may_choose = asked.auto and basis not in (Basis.STATED, Basis.PUBLISHED)
    # Ranking takes long on large images, so there only a gross mistake is looked for.
    is_plausible = model.preprocessing.size > MAX_UNCROPPED and (fit.gap < _GROSS_GAP or basis is Basis.PUBLISHED)
    if basis is not Basis.NONE and not may_choose and (fit.misfit <= EXACT or is_plausible):
        return name, [(fit, name)]
    others = [key for key in candidates if key != name]
    ranking = sorted(
        [(fit, name), *((statistics.best_fit(model.backbone, layer, views, candidates[key]), key) for key in others)]
    )
    best, first = ranking[0]
    if may_choose and _is_clear(ranking):
        model.set_preprocessing(replace(model.preprocessing, mean=candidates[first][0], std=candidates[first][1]))
        return first, ranking
    if basis is Basis.NONE:
        fault = "no file records its normalisation"
    elif asked.check and _is_contradicted(fit, ranking, basis):
        keep = "name the project with --format" if basis is Basis.GUESS else "add `check: false` to --preprocessing"
        fault = f"its statistics contradict {_values(stated)} (misfit {fit.misfit:.2f}). If you are sure, {keep}"
    else:
        return name, ranking
    step = (
        "Take the first with" if _is_clear(ranking) else "None is clearly right. Give the one that it was trained with:"
    )
    option = _option(asked, candidates[first] if best.misfit <= LOOSE else None)
    raise InputError(f"{fault}. Its first BatchNorm's statistics rank {_listing(ranking[:3])}. {step} {option}")


def _is_clear(ranking: Ranking) -> bool:
    """Return whether the best normalisation fits, and is far enough ahead to be taken."""
    best, second = ranking[0][0].misfit, ranking[1][0].misfit
    if best <= GOOD:
        return second - best >= max(0.2, 0.15 * best)
    return best <= LOOSE and second >= 2 * best


def _is_contradicted(stated: Fit, ranking: Ranking, basis: Basis) -> bool:
    """Return whether another normalisation fits, or at least has the right variances, while this one is far off."""
    best = ranking[0][0]
    if basis is Basis.GUESS and best.misfit <= EXACT and stated.misfit >= best.misfit + 0.5:
        return True
    # On images of quite another kind, such as line drawings, a rival can come near by chance, but fits no better.
    is_gross = stated.gap >= _GROSS_GAP and stated.misfit >= 3 * best.misfit and basis is not Basis.PUBLISHED
    return (best.misfit <= LOOSE and stated.is_far_behind(best)) or (
        is_gross and any(fit.is_near(0.3) for fit, _ in ranking)
    )


def _rank_parts(
    model: Classifier,
    layer: nn.BatchNorm2d,
    images: Tensor,
    kinds: Sequence[str],
    install: Callable[[str], None],
    enough: float = GOOD,
) -> Ranking:
    """Rank the `kinds` of a part without weights. The first kind leads unless another is plainly right.

    The others are not tried if its misfit is at most `enough`. The model is left with the kind that leads.
    """

    def fit_with(kind: str) -> tuple[Fit, str]:
        install(kind)
        normalisation = (model.preprocessing.mean, model.preprocessing.std)
        return statistics.best_fit(model.backbone, layer, {"": images}, normalisation), kind

    usual, _ = first = fit_with(kinds[0])
    if usual.misfit <= enough:
        return [first]
    ranking = sorted([first, *map(fit_with, kinds[1:])])
    best = ranking[0][0]
    if not ((best.is_near(0.5) and usual.is_far_behind(best)) or best.misfit <= min(GOOD, usual.misfit / 3)):
        ranking.sort(key=lambda entry: entry != first)
    install(ranking[0][1])
    return ranking


def _settle_stem(model: Classifier, layers: list[nn.BatchNorm2d], images: Tensor, asked: LoadOptions) -> str:
    """Check whether a max-pool follows a ResNet's first convolution, and return what was changed, as a clause."""
    backbone, architecture = model.backbone, model.architecture
    stage = getattr(backbone, "layer1", nn.Identity())
    layer = next((layer for layer in layers if layer in set(stage.modules())), None)
    if architecture is None or layer is None or not hasattr(backbone, "maxpool"):
        return ""
    own = backbone.get_submodule("maxpool")
    is_pooled = not isinstance(own, nn.Identity)
    stem = "cifar" if architecture.stem == "default" and not is_pooled else architecture.stem
    pools = {stem: own, _OTHER_STEM[stem]: nn.Identity() if is_pooled else nn.MaxPool2d(3, 2, 1)}
    ranking = _rank_parts(model, layer, images, list(pools), lambda kind: backbone.add_module("maxpool", pools[kind]))
    if ranking[0][1] == stem:
        return ""
    found = f"{'no' if is_pooled else 'a'} max-pool after its first convolution: they rank {_listing(ranking)}"
    require(
        asked.auto and asked.stem is None,
        f"its stored statistics show that it was trained with {found}. Use --stem {ranking[0][1]}",
    )
    model.architecture = replace(architecture, stem=ranking[0][1])
    return f". The next one's show {found}"


def _settle_shortcut(model: Classifier, layers: list[nn.BatchNorm2d], images: Tensor, is_needed: bool) -> str:
    """Check a CIFAR ResNet's zero-padding shortcuts, and return what was found, as a clause."""
    architecture = model.architecture
    shortcuts = {name: part for name, part in model.backbone.named_modules() if isinstance(part, PaddedShortcut)}
    if architecture is None or not shortcuts or backbones.POSITION in architecture.backbone_args:
        return ""
    name, first = next(iter(shortcuts.items()))
    block = set(model.backbone.get_submodule(name.rpartition(".")[0]).modules())
    last = max(index for index, layer in enumerate(layers) if layer in block)
    if last + 1 == len(layers):
        require(not is_needed, _SAY_SHORTCUT)
        return ""

    def install(kind: str) -> None:
        for shortcut in shortcuts.values():
            shortcut.kind = kind

    usual = first.kind
    images = images[:: max(1, len(images) // 250)]
    kinds = list(dict.fromkeys([usual, *SHORTCUTS]))
    ranking = _rank_parts(model, layers[last + 1], images, kinds, install, enough=0 if is_needed else GOOD)
    best, kind = ranking[0]
    if len(ranking) > 1:
        second = ranking[1][0]
        before = _rank_parts(model, layers[last], images, [kind], install)[0][0]
        none_fits = before.misfit <= LOOSE and min(best, second).is_far_behind(before)
        require(
            not none_fits and (kind == usual or second.misfit >= 2 * best.misfit),
            "its stored statistics contradict the usual zero-padding shortcut, and do not single out another: they "
            f"rank {_listing(sorted(ranking))}. {OWN_NETWORK}",
        )
        require(not is_needed or best.misfit <= min(LOOSE, second.misfit / 2), _SAY_SHORTCUT)
    if kind == usual and not is_needed:
        return ""
    model.architecture = replace(architecture, backbone_args=architecture.backbone_args | {"shortcut": kind})
    return f". Later ones show the shortcut {_listing(ranking[:1])}"


def _listing(ranking: Ranking) -> str:
    return ", then ".join(f"'{name}' (misfit {fit.misfit:.2f})" for fit, name in ranking)


def _values(normalisation: Normalisation) -> str:
    mean, std = (", ".join(f"{value:.4g}" for value in values) for values in normalisation)
    return f"mean: [{mean}], std: [{std}]"


def _option(asked: LoadOptions, normalisation: Normalisation | None) -> str:
    """Return the option to paste, or with no normalisation to fill in, with the user's other values kept."""
    others = [
        f"{key}: {'null' if value is None else value}, "
        for key, value in asked.overrides.items()
        if key not in ("mean", "std")
    ]
    values = _values(normalisation) if normalisation else "mean: [R, G, B], std: [R, G, B]"
    return f"--preprocessing '{{{''.join(others)}{values}}}'"
