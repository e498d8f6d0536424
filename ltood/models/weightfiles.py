"""Opening and downloading weight files. No code in a file is ever run."""

import hashlib
import pickle
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit, urlunsplit

import numpy as np
import safetensors.torch
import torch
from filelock import FileLock

from ltood.errors import InputError, require
from ltood.files import cache_folder

_scalar = np.float64(0).__reduce__()[0]
# The baselines keep accuracy histories as NumPy scalars, under NumPy 1's name or NumPy 2's.
_NUMPY_SCALARS: list[Any] = [
    _scalar, (_scalar, "numpy.core.multiarray.scalar"), np.dtype,
    np.dtypes.Float64DType, np.dtypes.Float32DType, np.dtypes.Int64DType,
]  # fmt: skip


def read_weights(file: Path, name: str | None = None) -> Any:
    """The tensors and plain values in a torch or safetensors file."""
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
        with torch.serialization.safe_globals(_NUMPY_SCALARS), warnings.catch_warnings(action="ignore"):
            return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        kind = re.search(r"GLOBAL (\S+)", str(error))
        raise InputError(
            f"{name} holds a pickled Python object{f' ({kind[1]})' if kind else ''}, which could run code, so it "
            "was not opened. Ask for a plain state dict: torch.save(model.state_dict(), file)."
        ) from error
    except Exception as error:  # a damaged file fails in many ways
        raise InputError(f"{name} is cut off or damaged; download it again ({type(error).__name__})") from error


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


def public_url(url: str) -> str:
    """Without its password and query, which may be secret and would end up in results and W&B."""
    parts = urlsplit(url)
    return urlunsplit((parts.scheme, parts.netloc.rpartition("@")[2], parts.path, "", ""))


def download_weights(url: str, sha256: str | None) -> Any:
    """Through the cache. Only a whole file that opens as weights stays there."""
    import pooch

    pooch.get_logger().setLevel("ERROR")
    shown, folder = public_url(url), cache_folder() / "checkpoints"
    file = folder / hashlib.sha256(url.encode()).hexdigest()[:24]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{file}.lock"):
            known = sha256 and f"sha256:{sha256.strip()}"
            pooch.retrieve(url, known, file.name, folder, progressbar=True)
    except ValueError as error:
        raise InputError(f"{shown} does not have the SHA-256 checksum {sha256}") from error
    except OSError as error:  # which requests' errors are; their text repeats the whole URL
        status = getattr(getattr(error, "response", None), "status_code", None)
        cause = f"HTTP {status}" if status else f"no connection, or it was cut off ({type(error).__name__})"
        raise InputError(f"Cannot download {shown}: {error.strerror if error.errno else cause}") from error
    try:
        return read_weights(file, shown)
    except InputError:
        file.unlink(missing_ok=True)
        raise
