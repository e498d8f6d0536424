"""Which device does the work, and how much memory there is. Nothing here falls back to the CPU unasked."""

import os
import platform
import re
import resource
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Literal

import torch

from ltood.errors import InputError

_OLDER_BUILD = "pip install torch torchvision --force-reinstall --index-url https://download.pytorch.org/whl/cu126"
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = platform.processor() or platform.machine()
    with suppress(OSError):
        if match := re.search(r"model name\s*:\s*(.+)", Path("/proc/cpuinfo").read_text()):
            name = match[1]
    if device.type != "cpu":
        return f"{name}, {device.type}"
    threads = torch.get_num_threads()
    return f"{name}, 1 thread" if threads == 1 else f"{name}, {threads} threads"


def nvidia_driver() -> str | None:
    """Return the driver's version, if this process is given an NVIDIA GPU, whether or not torch can use it."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not any(Path("/dev").glob("nvidia[0-9]*")):
        return None
    with suppress(OSError):
        if match := re.search(r"\b\d{3}\.\d+(\.\d+)?", Path("/proc/driver/nvidia/version").read_text()):
            return match[0]
    return "of unknown version"


def gpu_problem() -> str | None:
    """Return why a GPU that is present cannot be used, and what to install; or None."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        is_available = torch.cuda.is_available()
    build = f"torch {torch.__version__}"
    if is_available:
        capability = torch.cuda.get_device_capability()
        built_for = [int(match[0]) for name in torch.cuda.get_arch_list() if (match := re.search(r"\d+", name))]
        if torch.version.hip or 10 * capability[0] + capability[1] >= min(built_for, default=0):
            return None
        return f"{build} has no kernels for the {torch.cuda.get_device_name()}. Install an older build: {_OLDER_BUILD}"
    driver = nvidia_driver()
    said = next((" ".join(str(w.message).split())[:200] for w in caught if "CUDA" in str(w.message)), None)
    if driver is None and torch.cuda.device_count() == 0 and (said is None or "no NVIDIA driver" in said):
        return None
    if torch.version.cuda is None:
        return f"{build} is built without CUDA. Install a CUDA build: {_OLDER_BUILD}"
    return (
        f"{build} is built for CUDA {torch.version.cuda}, and cannot start on driver {driver or '(unknown)'}"
        f"{f' ({said})' if said else ''}. CUDA 13 needs driver 580 or later. Update the driver, or: {_OLDER_BUILD}"
    )


def default_accelerator(wants_several: bool, cpu_option: str) -> Literal["cuda", "cpu"]:
    """Return the GPU, or the CPU on a machine that has none. `cpu_option` is how the user asks for the CPU."""
    if problem := gpu_problem():
        raise InputError(f"This machine's GPU cannot be used: {problem}\nTo work on the CPU, pass {cpu_option}.")
    if torch.cuda.is_available():
        return "cuda"
    if wants_several:
        build = f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "is built without CUDA"
        raise InputError(
            f"Several devices are asked for, but no GPU is visible (torch {torch.__version__} {build}). If there "
            f"should be one, check the driver with nvidia-smi, and CUDA_VISIBLE_DEVICES; a driver before 580 needs: "
            f"{_OLDER_BUILD}\nTo start processes on the CPU instead, pass {cpu_option}."
        )
    return "cpu"


def default_precision(accelerator: str) -> Literal["bf16-mixed", "32-true"]:
    """Return bf16 only where the hardware has it: emulated, it can be ten times slower than float32."""
    if accelerator in ("cuda", "gpu") and torch.cuda.is_available():
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_bf16 = accelerator == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return "bf16-mixed" if has_bf16 else "32-true"


def usable_device(name: str | torch.device | None) -> torch.device:
    """Return the device of that name, or by default the first GPU."""
    name = name or default_accelerator(False, "--device cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"The device '{name}' cannot be used: {gpu_problem() or error}") from error


def memory_limit() -> int:
    """Return the least of the machine's memory, its container's limit, and what is left of `ulimit -v`, in bytes."""
    page = os.sysconf("SC_PAGE_SIZE")
    limits = [page * os.sysconf("SC_PHYS_PAGES")]
    for file in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # no such container, or "max"
            limits.append(int(Path(file).read_text()))
    if (addresses := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        with suppress(OSError):
            limits.append(addresses - page * int(Path("/proc/self/statm").read_text().split()[0]))
    return min(limits)


def free_memory(device: torch.device) -> int:
    """Return the bytes that are free on a GPU, or else `memory_limit`."""
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else memory_limit()
