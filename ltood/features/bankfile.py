"""A bank as `bank.npz`, which ltood writes and which anybody can write from another framework."""

import hashlib
import json
import re
import zipfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ltood import files
from ltood.data.classes.numbering import MAX_CLASSES
from ltood.data.duplicates.identity import UNKNOWN, as_number
from ltood.data.duplicates.roles import without_copies
from ltood.data.images import digest
from ltood.data.splitting import format2
from ltood.errors import InputError, require, unknown
from ltood.features.bank import BY_LABELS, MADE_UP, Bank, data_id
from ltood.features.embedded import Embedded
from ltood.models.classifier import USUAL_OUTPUTS
from ltood.provenance import Provenance
from ltood.results import FORMAT

Arrays = dict[str, np.ndarray]
_PARTS = (*USUAL_OUTPUTS, "id_labels", "labels", "digests", "groups")
_SET = re.compile(rf"(train|val|test|{MADE_UP}|ood_.+|shifted_.+)_features")
_RECORDED = (
    "name", "classes", "ood_groups", "model_id", "fingerprints", "identified_by", "format1_id", "held_out", "left_out",
    "is_own_train",
)  # fmt: skip


def _arrays_of(bank: Bank) -> Arrays:
    """Return the file's arrays. The logits are left out where the head gives them again."""
    arrays: Arrays = {}
    if bank.weight is not None and bank.bias is not None:
        arrays = {"weight": bank.weight.numpy(), "bias": bank.bias.numpy()}
    for key, embedded in (bank.by_key() | ({MADE_UP: bank.made_up} if bank.made_up else {})).items():
        for name, values in embedded.outputs.items():
            if name != "logits" or bank.weight is None:
                arrays[_output_key(key, name)] = values.numpy()
        arrays[_labels_key(key)] = embedded.labels
        arrays[f"{key}_digests"] = embedded.digests
        if embedded.groups is not None:
            arrays[f"{key}_groups"] = embedded.groups
    return arrays | ({} if bank.folds is None else {"folds": bank.folds})


def size_of(bank: Bank) -> int:
    """Return the bytes that its file would take."""
    return sum(array.nbytes for array in _arrays_of(bank).values())


def save_bank(bank: Bank, path: Path) -> None:
    arrays: dict[str, Any] = _arrays_of(bank)
    about = {name: getattr(bank, name) for name in _RECORDED}
    about |= {"format": FORMAT, "content": _content_id(arrays), "provenance": asdict(bank.provenance)}
    with files.atomic(path) as file:
        np.savez(file, **arrays, ltood=json.dumps(about | {"ood": list(bank.ood)}))


def load_bank(path: Path) -> Bank:
    """Read a bank of any format, or of another framework, and leave out the images that stand in two roles."""
    try:
        require(path.is_file(), "no such file")
        require(zipfile.is_zipfile(path), "it is not a whole .npz file")
        with np.load(path, allow_pickle=False) as archive:
            arrays = dict(archive)
        about = json.loads(str(arrays.pop("ltood"))) if "ltood" in arrays else None
        require(not about or about["format"] <= FORMAT, f"it has format {about and about['format']}; upgrade ltood")
        bank = _assemble(arrays, path.stem, about.get("ood", []) if about else [])
        if about is None:
            bank = replace(bank, provenance=Provenance(path.stem, str(path)), model_id=_content_id(arrays), folds=None)
            bank = _identified_by_labels(bank)
        elif about["format"] == 1:
            bank = _from_format1(bank, about, _content_id(arrays))
        else:
            bank = _as_recorded(bank, about, _content_id(arrays))
        return _without_copies(replace(bank, has_feature_digests="train_digests" not in arrays))
    except (ValueError, OSError, zipfile.BadZipFile) as error:
        raise InputError(f"{path}: {error}") from error


def _content_id(arrays: Arrays) -> str:
    state = hashlib.sha256()
    for key in sorted(arrays):
        state.update(f"{key}{arrays[key].shape}".encode())
        state.update(np.ascontiguousarray(arrays[key]).data)
    return state.hexdigest()[:24]


def _identified_by_labels(bank: Bank) -> Bank:
    """Identify the sets by their labels: features differ from model to model, and nothing else is known."""
    fingerprints = {key: digest(embedded.labels.tobytes()).hex() for key, embedded in bank.ranked_sets().items()}
    return replace(bank, fingerprints=fingerprints, identified_by=BY_LABELS, format1_id=data_id(fingerprints))


def _as_recorded(bank: Bank, about: dict[str, Any], content: str) -> Bank:
    recorded = {name: about[name] for name in _RECORDED if name in about}
    bank = replace(bank, **recorded, provenance=Provenance(**about["provenance"]))
    if content == about["content"]:
        return _from_format2(bank) if about["format"] == 2 else bank
    # Somebody has changed its arrays, such as its head, so it is no longer the model that ltood recorded.
    provenance = Provenance(bank.provenance.method + " (changed)", classes=bank.classes)
    bank = replace(bank, model_id=content, provenance=provenance, folds=None)
    for embedded in bank.by_key().values():
        for name in ("mirrored", "voted"):  # they are the old head's
            embedded.outputs.pop(name, None)
    return bank if bank.fingerprints.keys() == bank.ranked_sets().keys() else _identified_by_labels(bank)


def _from_format2(bank: Bank) -> Bank:
    """Add the folds of a frozen backbone's own training images, which format 2 drew anew each time."""
    train = bank.train
    if bank.provenance.probe is None:
        return bank
    return replace(bank, folds=format2.assign_folds(train.features.numpy(), train.labels, train.groups))


def _from_format1(bank: Bank, about: dict[str, Any], content: str) -> Bank:
    """Mark the copies of training images. Format 1 kept no digests, but it listed the copies that it had found."""
    for role, copies in about["copies"].items():
        getattr(bank, role).digests[copies] = bank.train.digests.max()
    data = about["data"]
    recorded = {name: data[name] for name in ("name", "classes", "ood_groups", "fingerprints", "identified_by")}
    return replace(
        bank, **recorded, format1_id=data["id"], model_id=content, provenance=Provenance(**about["provenance"])
    )


def _without_copies(bank: Bank) -> Bank:
    cleaned = without_copies(bank)
    fingerprints = dict(bank.fingerprints)
    for key, embedded in cleaned.ranked_sets().items():
        if len(embedded) != len(bank.ranked_sets()[key]):
            fingerprints[key] = digest(fingerprints[key].encode(), embedded.labels.tobytes()).hex()
    return (
        cleaned if fingerprints == bank.fingerprints else replace(cleaned, fingerprints=fingerprints, format1_id=None)
    )


def _output_key(key: str, name: str) -> str:
    return f"{key}_{name}" if name in USUAL_OUTPUTS else f"outputs/{name}/{key}"


def _further_outputs(arrays: Arrays) -> list[str]:
    """Return the names of the head's own outputs."""
    return list(dict.fromkeys(key.split("/")[1] for key in arrays if key.startswith("outputs/")))


def _labels_key(key: str) -> str:
    return f"{key}_id_labels" if key.startswith(("ood_", MADE_UP)) else f"{key}_labels"


def _tensor(array: np.ndarray, key: str, shape: tuple[int | None, ...], dtype: type = np.float32) -> Tensor:
    fits = array.ndim == len(shape) and all(want in (None, got) for want, got in zip(shape, array.shape, strict=True))
    wanted = ", ".join("N" if size is None else str(size) for size in shape)
    require(fits and array.size and array.dtype.kind in "fiu", f"{key} must be numbers ({wanted}), not {array.shape}")
    values = torch.from_numpy(array.astype(dtype, copy=False))
    require(values.sum().isfinite(), f"{key} contains NaN or infinity")
    return values


def _labels(key: str, arrays: Arrays, count: int) -> np.ndarray:
    name = _labels_key(key)
    is_labelled = not name.endswith("_id_labels")
    require(name in arrays or not is_labelled, f"it has no {name}")
    labels = _tensor(arrays.get(name, np.full(count, -1)), name, (count,), np.float64).numpy()
    least = 0 if is_labelled else -1
    require((labels == labels.round()).all() and labels.min() >= least, f"{name} must be whole numbers from {least}")
    require(is_labelled or labels.min() < 0, f"{name} leaves no OOD image")
    return labels.astype(np.int64)


def _feature_digests(features: Tensor) -> np.ndarray:
    """Return identities for a bank that has none. Equal features stand for equal images, unless they are all zero."""
    return np.array([as_number(digest(row.tobytes())) if row.any() else UNKNOWN for row in features.numpy()])


def _embedded(key: str, arrays: Arrays, width: int | None) -> Embedded:
    require(f"{key}_features" in arrays, f"it has no {key}_features")
    features = _tensor(arrays[f"{key}_features"], f"{key}_features", (None, width))
    outputs = {"features": features}
    for name in (*USUAL_OUTPUTS[1:], *_further_outputs(arrays)):
        if (array := arrays.get(_output_key(key, name))) is not None:
            is_score = array.ndim == 1
            shape = (len(features),) if is_score else (len(features), None)
            outputs[name] = _tensor(
                array, _output_key(key, name), shape, np.float64 if name == "outlier_score" else np.float32
            )
    digests = arrays.get(f"{key}_digests")
    if digests is None or digests.shape != (len(features),):
        digests = _feature_digests(features)
    return Embedded(outputs, _labels(key, arrays, len(features)), digests, groups=arrays.get(f"{key}_groups"))


def _assemble(arrays: Arrays, name: str, ood_names: list[str]) -> Bank:
    """Check the arrays and make a bank of them. `ood_names` are test sets, even if they begin with `val`."""
    keys = [match[1] for key in arrays if (match := _SET.fullmatch(key))]
    known = {"weight", "bias", "folds", *(f"{key}_{part}" for key in keys for part in _PARTS)}
    known |= {_output_key(key, output) for key in keys for output in _further_outputs(arrays)}
    for key in arrays:
        if key not in known:
            role = key.rpartition("_")[0]
            require(role not in ("train", "val", "test") or role in keys, f"it has no {role}_features")
            usual = [f"{role}_{part}" for role in ("train", "val", "test") for part in ("features", "labels")]
            raise unknown("array", key, [*usual, "ood_NAME_features", "ood_val_NAME_features", "weight", "bias"])
    train = _embedded("train", arrays, None)
    width = train.features.shape[1]
    sets = {key: _embedded(key, arrays, width) for key in keys if key != "train"}
    require("weight" in arrays or "bias" not in arrays, "it has a bias and no weight")
    weight = bias = None
    if "weight" in arrays:
        weight = _tensor(arrays["weight"], "weight", (None, width))
        bias = _tensor(arrays.get("bias", np.zeros(len(weight))), "bias", (len(weight),))
        for key, embedded in sets.items():
            logits = torch.addmm(bias, embedded.features, weight.T)
            sets[key] = replace(embedded, outputs={"logits": logits} | embedded.outputs)
    for output in (*USUAL_OUTPUTS, *_further_outputs(arrays)):
        require(len({output in s.outputs for s in sets.values()}) <= 1, f"only some of its sets have {output}")
    for key, embedded in sets.items():
        if (mirrored := embedded.outputs.get("mirrored")) is not None:
            require("logits" in embedded.outputs, f"{key}_mirrored needs the logits of one view too, or `weight`")
            require(mirrored.shape == embedded.outputs["logits"].shape, f"{key}_mirrored must have a column a class")
    widths = {s.outputs["logits"].shape[-1] for s in sets.values() if "logits" in s.outputs}
    require(len(widths) <= 1, "its sets' logits differ in width")
    largest = max(int(embedded.labels.max()) for embedded in (train, *sets.values()))
    num_classes = widths.pop() if widths else largest + 1 if weight is None else len(weight)
    require(largest < min(num_classes, MAX_CLASSES), f"the label {largest} is outside the head")
    ood: dict[str, Embedded] = {}
    ood_val: dict[str, Embedded] = {}
    for key, embedded in sets.items():
        if re.match("ood_val(_|$)", key) and key.removeprefix("ood_") not in ood_names:
            ood_val[key.removeprefix("ood_val_")] = embedded
        elif key.startswith("ood_"):
            ood[key.removeprefix("ood_")] = embedded
    roles: dict[str, Any] = {role: sets.get(role) for role in ("val", "test", MADE_UP)}
    roles["shifted"] = {key.removeprefix("shifted_"): one for key, one in sets.items() if key.startswith("shifted_")}
    roles |= {"train": train, "ood": ood, "ood_val": ood_val}
    return Bank(**roles, name=name, num_classes=num_classes, weight=weight, bias=bias, folds=arrays.get("folds"))
