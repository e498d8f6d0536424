"""A feature bank: everything that the detectors need from a model, in memory or as bank.npz."""

import json
import re
import zipfile
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ltood import files
from ltood.data.classes import MAX_CLASSES
from ltood.data.images import ImageSet, digest
from ltood.errors import InputError, require, unknown
from ltood.models.classifier import Provenance

FORMAT = 1
_PARTS = ("features", "logits", "midlevel", "outlier_score")
_KEY = re.compile(
    r"(?P<set>train|val|test|ood_val_.+?|ood_.+?)_(?P<part>features|logits|midlevel|outlier_score|id_labels|labels)"
)


@dataclass
class Embedded:
    """One set as the network saw it, on the CPU. In an OOD set, labels of 0 or more mark images that count as ID."""

    features: Tensor
    labels: np.ndarray
    logits: Tensor | None = None
    midlevel: Tensor | None = None
    outlier_score: Tensor | None = None
    images: ImageSet | None = None

    def extras(self) -> dict[str, Tensor | None]:
        return {part: getattr(self, part) for part in _PARTS[1:]}

    def fingerprint(self) -> str:
        if self.images is not None:
            return self.images.fingerprint()
        return digest(self.labels.tobytes()).hex()  # features differ from model to model; labels do not


@dataclass
class Bank:
    train: Embedded
    test: Embedded
    ood: dict[str, Embedded]
    num_classes: int
    val: Embedded | None = None
    ood_val: dict[str, Embedded] = field(default_factory=dict)
    weight: Tensor | None = None
    bias: Tensor | None = None
    provenance: Provenance = field(default_factory=Provenance)
    data: dict[str, Any] = field(default_factory=dict)  # `describe`'s result
    model_id: str = ""
    copies: dict[str, list[int]] = field(default_factory=dict)  # of val and test, the training images' duplicates

    def sets(self) -> dict[str, Embedded]:
        named = {"train": self.train, "test": self.test} | ({"val": self.val} if self.val else {})
        return named | {f"{k}_{n}": s for k in ("ood", "ood_val") for n, s in getattr(self, k).items()}

    @property
    def counts(self) -> np.ndarray:
        return np.bincount(self.train.labels, minlength=self.num_classes)

    def describe(self, name: str, classes: list[str] | None, ood_groups: dict[str, str]) -> None:
        """Record what identifies the data. Runs are ranked together only where `id` agrees."""
        scored = {"train": self.train, "test": self.test} | {f"ood_{k}": v for k, v in sorted(self.ood.items())}
        prints = {key: embedded.fingerprint() for key, embedded in scored.items()}
        self.data = {
            "name": name,
            "id": digest(json.dumps(prints).encode()).hex()[:12],
            "identified_by": "labels and sizes" if self.train.images is None else "images and labels",
            "fingerprints": prints,
            "sizes": {key: len(embedded.labels) for key, embedded in self.sets().items()},
            "classes": classes,
            "class_counts": self.counts.tolist(),
            "ood_groups": ood_groups,
        }


def save_bank(bank: Bank, path: Path) -> None:
    arrays: dict[str, Any] = {k: v.numpy() for k in ("weight", "bias") if (v := getattr(bank, k)) is not None}
    for name, embedded in bank.sets().items():
        parts = (part for part in _PARTS if part != "logits" or bank.weight is None)
        arrays |= {f"{name}_{p}": v.numpy() for p in parts if (v := getattr(embedded, p)) is not None}
        arrays[f"{name}_id_labels" if name.startswith("ood_") else f"{name}_labels"] = embedded.labels
    about = {"provenance": asdict(bank.provenance), "data": bank.data, "model_id": bank.model_id}
    with files.atomic(path) as file:
        np.savez(file, **arrays, ltood=json.dumps({"format": FORMAT, "copies": bank.copies, **about}))


def load_bank(path: Path) -> Bank:
    try:
        require(path.is_file(), "no such file")
        require(zipfile.is_zipfile(path), "it is not a whole .npz file")
        with np.load(path, allow_pickle=False) as archive:
            return _assemble(dict(archive), path)
    except (ValueError, OSError, zipfile.BadZipFile) as error:
        raise InputError(f"{path}: {error}") from error


def _tensor(array: np.ndarray, key: str, shape: tuple[int | None, ...]) -> Tensor:
    fits = array.ndim == len(shape) and all(want in (None, got) for want, got in zip(shape, array.shape, strict=True))
    wanted = ", ".join("N" if size is None else str(size) for size in shape)
    require(fits and array.size and array.dtype.kind in "fiu", f"{key} must be numbers ({wanted}), not {array.shape}")
    values = torch.from_numpy(array.astype(np.float32, copy=False))
    require(values.sum().isfinite(), f"{key} contains NaN or infinity")
    return values


def _embedded(name: str, arrays: dict[str, np.ndarray], width: int | None) -> Embedded:
    require(f"{name}_features" in arrays, f"it has no {name}_features")
    features = _tensor(arrays[f"{name}_features"], f"{name}_features", (None, width))
    is_ood, count = name.startswith("ood_"), len(features)
    key = f"{name}_id_labels" if is_ood else f"{name}_labels"
    require(is_ood or key in arrays, f"it has no {key}")
    labels = _tensor(arrays.get(key, np.full(count, -1)), key, (count,)).numpy()
    require((labels == labels.round()).all() and labels.min() >= -is_ood, f"{key} must be whole numbers from 0")
    require(not is_ood or labels.min() < 0, f"{key} leaves no OOD image")
    shapes: dict[str, Any] = {"logits": (count, None), "midlevel": (count, None), "outlier_score": (count,)}
    parts: dict[str, Any] = {p: _tensor(arrays[k], k, s) for p, s in shapes.items() if (k := f"{name}_{p}") in arrays}
    if "outlier_score" in parts:
        parts["outlier_score"] = torch.from_numpy(arrays[f"{name}_outlier_score"].astype(float))
    return Embedded(features, labels.astype(np.int64), **parts)


def _assemble(arrays: dict[str, np.ndarray], path: Path) -> Bank:
    names: dict[str, None] = {}
    for key in arrays:
        if match := _KEY.fullmatch(key):
            names[match["set"]] = None
        elif key not in ("weight", "bias", "ltood"):
            usual = [f"{name}_{part}" for name in ("train", "val", "test") for part in ("features", "labels")]
            raise unknown("array", key, [*usual, "ood_NAME_features", "ood_val_NAME_features", "weight", "bias"])
    train = _embedded("train", arrays, None)
    width = train.features.shape[1]
    sets = {name: _embedded(name, arrays, width) for name in {"test": None} | names if name != "train"}
    ood_val = {name.removeprefix("ood_val_"): s for name, s in sets.items() if re.match("ood_val(_|$)", name)}
    ood = {name[4:]: s for name, s in sets.items() if re.match("ood_(?!val(_|$))", name)}
    require(ood, "it has no ood_NAME_features")
    require("weight" in arrays or "bias" not in arrays, "it has a bias and no weight")
    largest = max(int(s.labels.max()) for s in (train, *sets.values()))
    bank = Bank(train, sets["test"], ood, largest + 1, sets.get("val"), ood_val)
    if "weight" in arrays:
        bank.weight = _tensor(arrays["weight"], "weight", (None, width))
        bank.bias = _tensor(arrays.get("bias", np.zeros(len(bank.weight))), "bias", (len(bank.weight),))
        for embedded in sets.values():
            if embedded.logits is None:
                embedded.logits = torch.addmm(bank.bias, embedded.features, bank.weight.T)
    for part in _PARTS[1:]:
        require(len({getattr(s, part) is None for s in sets.values()}) == 1, f"only some of its sets have {part}")
    bank.num_classes = bank.num_classes if bank.test.logits is None else bank.test.logits.shape[1]
    require(largest < min(bank.num_classes, MAX_CLASSES), f"the label {largest} is outside the head")
    if "ltood" in arrays:
        about = json.loads(str(arrays["ltood"]))
        require(about["format"] <= FORMAT, f"it has format {about['format']}, from a newer ltood; upgrade")
        bank.provenance, bank.data = Provenance(**about["provenance"]), about["data"]
        bank.model_id, bank.copies = about["model_id"], about["copies"]
    else:
        bank.provenance = Provenance(method=path.stem, source=str(path))
        bank.model_id = digest(train.features[:256].numpy().tobytes()).hex()
        bank.describe(path.stem, None, {})
        seen = {digest(row.tobytes()) for row in train.features.numpy()}
        rows = {k: sets[k].features.numpy() for k in ("val", "test") if k in sets}
        bank.copies = {k: [i for i, r in enumerate(v) if digest(r.tobytes()) in seen] for k, v in rows.items()}
    return bank
