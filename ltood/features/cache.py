"""A frozen backbone's outputs, kept on disk by model and image."""

import uuid
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from ltood import files
from ltood.features.embedded import joined


class FeatureCache:
    """One model's folder of files, each with some images' keys and outputs.

    A file is written once, whole and under a name of its own, so jobs can share the folder with no lock. A file that
    cannot be read counts as absent.
    """

    def __init__(self, model_key: str) -> None:
        self.folder = files.cache_folder() / "features" / model_key

    def read(self, keys: np.ndarray) -> tuple[np.ndarray, dict[str, Tensor]]:
        """The places in `keys` of the images that are kept, and their outputs in that order."""
        wanted = defaultdict(list)
        for place, key in enumerate(keys.tolist()):
            wanted[key].append(place)
        places: list[int] = []
        parts = []
        for file in sorted(self.folder.glob("*.safetensors")):
            with suppress(OSError, safetensors.SafetensorError):
                stored = _keys_in(file)
                pairs = [(row, place) for row, key in enumerate(stored) for place in wanted.get(key, ())]
                pairs = list({place: (row, place) for row, place in pairs}.values())
                if pairs:
                    rows = torch.tensor([row for row, _ in pairs])
                    content = safetensors.torch.load_file(file)
                    parts.append({name: values[rows] for name, values in content.items() if name != "keys"})
                    places += [place for _, place in pairs]
                    for key in stored:
                        wanted.pop(key, None)
        return np.array(places, dtype=np.int64), joined(parts)

    def write(self, keys: np.ndarray, outputs: dict[str, Tensor]) -> None:
        content = {name: values.contiguous() for name, values in outputs.items()} | {"keys": torch.tensor(keys)}
        files.write(self.folder / f"{uuid.uuid4().hex}.safetensors", safetensors.torch.save(content))


def _keys_in(file: Path) -> list[int]:
    with safetensors.safe_open(file, "pt") as stored:
        return stored.get_tensor("keys").tolist()
