"""State dicts: finding them in a file, and loading them with nothing missing or left over."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ltood.errors import require

State = dict[str, Tensor]


def _is_state(value: Any) -> bool:
    return isinstance(value, Mapping) and bool(value) and all(isinstance(v, Tensor) for v in value.values())


def unwrap(content: Any) -> State:
    """The state dict in a file, without the prefixes that DataParallel and torch.compile add."""
    if not _is_state(content):
        found = [key for key, value in content.items() if _is_state(value)] if isinstance(content, Mapping) else []
        require(found, "it holds no state dict")
        require(len(found) == 1, f"it holds several state dicts ({', '.join(found)}); save one of them alone")
        content = content[found[0]]
    return {re.sub(r"^((module|_orig_mod)\.)+", "", str(key)): value for key, value in content.items()}


def shapes(state: Mapping[str, Tensor]) -> dict[str, tuple[int, ...]]:
    """Old files lack BatchNorm's step counters, which inference does not use."""
    return {k: tuple(v.shape) for k, v in state.items() if not k.endswith("num_batches_tracked")}


def load_exactly(module: nn.Module, state: State) -> None:
    wanted, given = shapes(module.state_dict()), shapes(state)
    faults = {
        "weights are missing": [key for key in wanted if key not in given],
        "weights are unexplained": [key for key in given if key not in wanted],
        "weights have the wrong shape": [
            f"{key} is {given[key]}, not {shape}" for key, shape in wanted.items() if given.get(key, shape) != shape
        ],
        "weights hold NaN or infinity": [key for key in given if not state[key].isfinite().all()],
    }
    found = [f"{len(keys)} {fault} ({'; '.join(keys[:3])})" for fault, keys in faults.items() if keys]
    require(not found, " and ".join(found))
    module.load_state_dict(state, strict=False)
