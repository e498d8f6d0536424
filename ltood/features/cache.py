"""A frozen backbone's outputs, kept on disk by model and image."""

import glob
import zlib
from collections import defaultdict
from collections.abc import Set
from contextlib import suppress
from pathlib import Path

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from ltood import files
from ltood.errors import InputError
from ltood.features.embedded import joined
from ltood.runtime.progress import note


class FeatureCache:
    """One model's folder of files, each with some images' keys and outputs. A fault in it costs only time.

    A file is written once and whole, so jobs can share the folder with no lock. Its name holds a checksum of its keys
    and one of all its bytes, and a file that does not match its name is deleted.
    """

    def __init__(self, model_key: str) -> None:
        self.folder = files.cache_folder() / "features" / model_key
        self._is_writable = True

    def read(self, keys: np.ndarray) -> tuple[np.ndarray, dict[str, Tensor]]:
        """Return the places in `keys` of the images that are kept, and their outputs in that order."""
        wanted = defaultdict(list)
        for place, key in enumerate(keys.tolist()):
            wanted[key].append(place)
        places: list[int] = []
        parts = []
        for file in sorted(glob.glob("*.safetensors", root_dir=self.folder)):
            if content := _intact_content(self.folder / file, wanted.keys()):
                stored = content.pop("keys").tolist()
                pairs = [(row, place) for row, key in enumerate(stored) for place in wanted.pop(key, ())]
                rows = torch.tensor([row for row, _ in pairs])
                parts.append({name: values[rows] for name, values in content.items()})
                places += [place for _, place in pairs]
        return np.array(places, dtype=np.int64), joined(parts)

    def write(self, keys: np.ndarray, outputs: dict[str, Tensor]) -> None:
        """Keep these images' outputs. If the folder cannot be written, say so once and keep no more."""
        if not self._is_writable:
            return
        tensors = {name: values.contiguous() for name, values in outputs.items()} | {"keys": torch.tensor(keys)}
        content = safetensors.torch.save(tensors)
        try:
            files.write(self.folder / _file_name(keys.tolist(), content), content)
        except InputError as error:
            self._is_writable = False
            note(f"Features are not cached, so the next run will embed these images again. {error}")


def _keys_checksum(keys: list[int]) -> str:
    return f"{zlib.crc32(str(keys).encode()):08x}"


def _file_name(keys: list[int], content: bytes) -> str:
    return f"{_keys_checksum(keys)}-{zlib.crc32(content):08x}.safetensors"


def _intact_content(file: Path, wanted: Set[int]) -> dict[str, Tensor] | None:
    """Return a file's tensors if it has any of the wanted keys, and delete it if it turns out to be damaged."""
    try:
        with safetensors.safe_open(file, "pt") as stored:
            keys = stored.get_tensor("keys").tolist()
        if file.name.startswith(_keys_checksum(keys)) and wanted.isdisjoint(keys):
            return None
        content = file.read_bytes()
        if file.name == _file_name(keys, content):
            return safetensors.torch.load(content)
    except OSError:  # it is gone, or is another user's
        return None
    except Exception:  # a damaged header fails in many ways
        pass
    with suppress(OSError):
        file.unlink()
    return None
