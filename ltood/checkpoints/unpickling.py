"""Reading a torch file with torch's restricted unpickler, which imports nothing and calls only what it is given.

Training scripts keep more than tensors in their files. NumPy arrays and `argparse.Namespace` are rebuilt, as they are
plain data. Any other object is read as an empty stand-in, so its class is never imported. A file that asks for a
function to be called is refused, and so is one that has only a whole pickled model, which needs its code.
"""

import argparse
import pickle
import re
import warnings
import zipfile
from collections import OrderedDict
from pathlib import Path

import numpy as np
import torch

from ltood.checkpoints.state import flatten

_NUMPY_FUNCTIONS = {"scalar": np.float64(0).__reduce__()[0], "_reconstruct": np.empty(0).__reduce__()[0]}
_PLAIN_DATA = [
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


def load(file: Path) -> object:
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
