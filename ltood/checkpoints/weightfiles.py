"""Opening and downloading weight files. No code in a file is ever run.

A torch file is read with torch's restricted unpickler, which imports nothing and calls only what it is given.
Training scripts keep more than tensors in their files. NumPy arrays and `argparse.Namespace` are rebuilt, as they are
plain data. Any other object is read as an empty stand-in, so its class is never imported. A file that asks for a
function to be called is refused, and so is one that has only a whole pickled model, which needs its code.
"""

import argparse
import filecmp
import hashlib
import pickle
import re
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from ltood.checkpoints.state import flatten
from ltood.errors import InputError, require
from ltood.files import cache_folder
from ltood.runtime.downloads import download, public_url

SUFFIXES = (".pth", ".pt", ".ckpt", ".safetensors", ".bin", ".param", ".tar", ".th", ".t7")
HUB_NAMES = ("model.safetensors", "pytorch_model.bin")  # of the weights that a config.json beside them describes
_MAX_ENTRIES = 10_000  # of a folder that is searched
_NUMPY_FUNCTIONS = {"scalar": np.float64(0).__reduce__()[0], "_reconstruct": np.empty(0).__reduce__()[0]}
_PLAIN_DATA: list = [
    argparse.Namespace,
    np.ndarray,
    np.dtype,
    *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdUS"},  # which leaves out arrays of objects
    *_NUMPY_FUNCTIONS.values(),
    *((function, f"numpy.core.multiarray.{name}") for name, function in _NUMPY_FUNCTIONS.items()),  # NumPy 1's names
]
_REBUILT = r"argparse\.Namespace|numpy\.(ndarray|dtype|_?core\.multiarray\.)"  # the names of those
# Values that pickle rebuilds by a call. The call goes to the stand-in, and gives nothing.
_HARMLESS_CALLS = (
    r"(pathlib|datetime|collections|omegaconf)\..+|functools\.partial|builtins\.range|.+\.InterpolationMode"
)
_RANDOM_GENERATORS = r"numpy\.random\..+|random\.Random|torch\._C\.Generator"
_PATHS = [f"{module}.{kind}Path" for module in ("pathlib", "pathlib._local") for kind in ("Posix", "Windows")]


def read_weights(file: Path, name: str | None = None) -> Any:
    """Return the tensors and plain values in a torch or safetensors file."""
    name = name or str(file)
    try:
        with open(file, "rb") as stream:
            start = stream.read(512)
    except OSError as error:
        raise InputError(f"{name}: {error.strerror}") from error
    require(start, f"{name} is empty; its download probably failed")
    require(
        not re.match(rb"(\xef\xbb\xbf)?\s*<(!|\?xml|html|head|body)", start, re.IGNORECASE),
        f"{name} is an HTML page, not a checkpoint. The server sent an error, login or confirmation page "
        "(Google Drive does): download the file in a browser.",
    )
    require(not start.startswith(b"version https://git-lfs"), f"{name} is a Git LFS pointer; run `git lfs pull`")
    is_safetensors = start[8:9] == b"{"
    require(is_safetensors or start.startswith((b"PK", b"\x80")), f"{name} is not a torch or safetensors file")
    if start.startswith(b"PK") and not is_safetensors:
        _check_archive(file, name)
    try:
        if is_safetensors:
            return safetensors.torch.load_file(file)
        return _unpickle(file)
    except pickle.UnpicklingError as error:
        require(
            f"Unsupported operand {ord(pickle.FRAME)}"
            not in str(error),  # which begins every pickle of protocol 4 or 5
            f"{name} was saved with pickle protocol 4 or 5, which torch's safe loader cannot read. Have it saved "
            "again with torch's default protocol: torch.save(content, file), without `pickle_protocol`.",
        )
        kind = re.search(r"GLOBAL (\S+)", str(error))
        raise InputError(
            f"{name} holds a pickled Python object{f' ({kind[1]})' if kind else ''}, which could run code, so it "
            "was not opened. Ask for a plain state dict: torch.save(model.state_dict(), file)."
        ) from error
    except Exception as error:  # a damaged file fails in many ways
        raise InputError(f"{name} is cut off or damaged; download it again ({type(error).__name__})") from error


class _Discarded:
    """The stand-in for a random generator, whose state is no dict."""

    def __setstate__(self, state: object) -> None:
        pass


class _StandInType(type):
    pickled_name: str

    def __call__(cls, *arguments: object) -> object:
        if re.fullmatch(_RANDOM_GENERATORS, cls.pickled_name):
            return _Discarded()
        if not re.fullmatch(_HARMLESS_CALLS, cls.pickled_name):
            raise pickle.UnpicklingError(f"GLOBAL {cls.pickled_name} is called")
        return OrderedDict()


def _stand_in(name: str) -> tuple[type, str]:
    """Make a class whose instances are ordered dicts, as torch's unpickler can give those items and attributes."""
    members = {"pickled_name": name, "__new__": lambda cls, *arguments: OrderedDict()}
    return _StandInType("StandIn", (), members), name


def _unpickle(file: Path) -> object:
    """Return the content of a torch file, on the CPU. Raise `pickle.UnpicklingError` for one that would need code."""
    is_listed = zipfile.is_zipfile(file)  # torch cannot list what a file in its older container names
    names = torch.serialization.get_unsafe_globals_in_checkpoint(file) if is_listed else _PATHS
    stand_ins = [_stand_in(name) for name in names if not re.match(_REBUILT, name)]
    allowed = [*_PLAIN_DATA, _Discarded, *stand_ins]
    with torch.serialization.safe_globals(allowed), warnings.catch_warnings(action="ignore"):
        content = torch.load(file, map_location="cpu", weights_only=True)
    parts = [content, *(content.values() if isinstance(content, dict) else ())]
    if any(isinstance(part, OrderedDict) and hasattr(part, "_modules") for part in parts) and not flatten(content):
        raise pickle.UnpicklingError("GLOBAL torch.nn.Module is a whole model")
    return content


def file_in(folder: Path) -> Path:
    """Return the checkpoint in a folder: a run's model.ckpt, or the only weight file at any depth."""
    for name in ("model.ckpt", *HUB_NAMES):
        if (folder / name).is_file():
            return folder / name
    found = _weight_files(folder.iterdir()) or _weight_files(islice(folder.rglob("*"), _MAX_ENTRIES))
    require(found, f"{folder} holds no checkpoint: no model.ckpt, and no other file that ends in {', '.join(SUFFIXES)}")
    # timm keeps its last and its best weights under several names.
    if all(filecmp.cmp(found[0], other, shallow=False) for other in found[1:]):
        return found[0]
    names = [str(file.relative_to(folder)) for file in found]
    best = next((file for file in found if "best" in file.name), found[-1])
    raise InputError(
        f"{folder} holds {len(found)} checkpoints ({', '.join(names[:8])}). Name one, as with --checkpoint {best}"
    )


def _weight_files(paths: Iterable[Path]) -> list[Path]:
    return sorted(
        path for path in paths if path.name.lower().endswith(SUFFIXES) and path.name[0] != "." and path.is_file()
    )


def _check_archive(file: Path, name: str) -> None:
    try:
        with zipfile.ZipFile(file) as archive:
            members = [Path(member).name for member in archive.namelist()]
    except zipfile.BadZipFile as error:
        raise InputError(f"{name} is cut off or damaged; download it again") from error
    require("data.pkl" in members, f"{name} is a zip archive; unpack it and name the checkpoint inside")
    require("constants.pkl" not in members, f"{name} is a TorchScript program, which is code; give a state dict")


def check_sha256(file: Path, expected: str) -> None:
    with open(file, "rb") as stream:
        found = hashlib.file_digest(stream, "sha256").hexdigest()
    require(found == expected.strip().lower(), f"{file} has the SHA-256 checksum {found}, not {expected}")


def is_url(source: str) -> bool:
    return source.startswith(("http://", "https://"))


def download_weights(url: str, sha256: str | None) -> object:
    """Download a file into the cache and return its content. Only a whole file that opens as weights stays there."""
    file = cache_folder() / "checkpoints" / hashlib.sha256(url.encode()).hexdigest()[:24]
    download(url, file, sha256 and f"sha256:{sha256.strip()}")
    try:
        return read_weights(file, public_url(url))
    except InputError:
        file.unlink(missing_ok=True)
        raise
