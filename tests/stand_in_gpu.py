"""A stand-in for one CUDA device, so that a machine with no GPU can find the mistakes that a GPU would refuse.

The numbers stay in the CPU's memory. A tensor is "on the GPU" if its storage is marked: it then reports `cuda:0`, hands
the mark on to whatever is computed from it, and is held to CUDA's rules. Kernels, streams, pinned memory, autocast and
the inside of a backward pass are not imitated.
"""

import os
import traceback
import warnings
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

CUDA = torch.device("cuda", 0)
# Of several tensors on any devices, the result is where the first one is.
MAY_MIX = {"copy_", "expand_as", "view_as", "reshape_as", "new_tensor", "_has_compatible_shallow_copy_type", "__set__"}
JOINS = {"cat", "concat", "stack"}  # these do not take a CPU scalar for a number
PRODUCTS = {"matmul", "__matmul__", "mm", "bmm", "addmm", "mv", "dot"}


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def is_on_gpu(tensor):
    return hasattr(tensor.untyped_storage(), "on_gpu")


def marked(value):
    for tensor in tensors_in(value):
        tensor.untyped_storage().on_gpu = True
    return value


def is_cuda(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


class StandInGPU(TorchFunctionMode):
    """`refusals` keeps every error, also those that the code under test caught. `calls` counts the device's work."""

    def __init__(self):
        super().__init__()
        self.refusals = []
        self.calls = 0
        self.process = os.getpid()

    def refuse(self, message):
        self.refusals.append("".join(traceback.format_stack(limit=7)[:-2]) + message)
        raise RuntimeError(message)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = getattr(function, "__name__", "")
        if name == "__get__":
            return self.attribute(function, args[0])
        if name in ("to", "cpu", "cuda", "type_as"):
            return self.moved(name, args[0], args[1:], kwargs)
        if name in ("_parse_to", "device"):
            return function(*args, **kwargs)
        tensors = tensors_in((args, kwargs))
        device = kwargs.get("device")
        works_on_gpu = any(map(is_on_gpu, tensors)) if device is None else is_cuda(device)
        if not works_on_gpu:
            result = function(*args, **kwargs)
            return result.clone() if device is not None and isinstance(result, Tensor) and is_on_gpu(result) else result
        self.calls += 1
        self.check(name, tensors if device is None else [], args, kwargs)
        if device is not None:
            kwargs["device"] = "cpu"
        result = function(*args, **kwargs)
        if name in MAY_MIX and not is_on_gpu(args[0]):
            return result
        if name in ("as_tensor", "asarray") and not is_on_gpu(result):  # it may share the host's memory
            result = result.clone()
        return marked(result)

    def attribute(self, getter, tensor):
        value = getter(tensor)
        if not is_on_gpu(tensor):
            return value
        name = getattr(getter.__self__, "__name__", "")
        return {"device": CUDA, "is_cuda": True, "is_cpu": False}.get(name, marked(value))

    def moved(self, name, tensor, args, kwargs):
        copies = kwargs.pop("copy", False)
        if name in ("cpu", "cuda"):
            device, dtype, layout = name, None, None
        elif args and isinstance(args[0], Tensor):
            device, dtype, layout = CUDA if is_on_gpu(args[0]) else args[0].device, args[0].dtype, None
        else:
            device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
        to_gpu = is_on_gpu(tensor) if device is None else is_cuda(device)
        copies = copies or to_gpu != is_on_gpu(tensor)
        result = tensor.to("cpu" if to_gpu else device, dtype, copy=copies, memory_format=layout)
        if to_gpu:
            self.check(name, [], (), {})
        return marked(result) if to_gpu else result

    def check(self, name, tensors, args, kwargs):
        if os.getpid() != self.process:
            self.refuse("Cannot re-initialize CUDA in forked subprocess")
        if name in ("numpy", "__array__", "pin_memory"):
            self.refuse(f"{name} needs a tensor on the CPU, and this one is on cuda:0")
        if kwargs.get("generator") is not None:
            self.refuse(f"{name} on cuda:0 cannot use a generator of the CPU")
        if name in PRODUCTS and not any(tensor.is_floating_point() for tensor in tensors):
            self.refuse(f"{name} is not implemented for integers on cuda:0")
        if name not in MAY_MIX and tensors and mixes(name, tensors, args):
            self.refuse(f"Expected all tensors of {name} to be on the same device, but found cuda:0 and cpu")


def mixes(name, tensors, args):
    """Whether a call with a tensor on the GPU also has one on the CPU where CUDA allows none."""
    if name in ("__getitem__", "__setitem__"):  # a GPU's tensor takes the CPU's indices, but not the other way round
        indices = [index for index in tensors_in(args[1]) if index.dim()]
        if not is_on_gpu(args[0]) and any(map(is_on_gpu, indices)):
            return True
        values = [value for value in tensors_in(args[2:]) if value.dim()]  # into a slice, they are simply copied
        return bool(indices) and any(is_on_gpu(value) != is_on_gpu(args[0]) for value in values)
    is_in_place = name in ("__iadd__", "__isub__", "__imul__", "__itruediv__") or name.rstrip("_") + "_" == name
    if is_in_place and not is_on_gpu(tensors[0]):
        return True
    return any(not is_on_gpu(tensor) and (tensor.dim() or name in JOINS) for tensor in tensors)


class StandInGraph(TorchDispatchMode):
    """Repeats the recorded operations on the recorded memory. Recording runs them, which counts as the first replay."""

    def __init__(self):
        super().__init__()
        self.operations = []
        self.replays = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if {torch.Tag.data_dependent_output} & set(operation.tags) or operation is torch.ops.aten.nonzero.default:
            raise RuntimeError(f"{operation} waits for the device, which a CUDA graph cannot")
        result = operation(*args, **kwargs or {})
        if not operation.is_view:
            self.operations.append((operation, args, kwargs or {}, result))
        return result

    def replay(self):
        self.replays += 1
        with torch.no_grad(), torch._C.DisableTorchFunction():
            for operation, args, kwargs, result in self.operations if self.replays > 1 else []:
                for old, new in zip(tensors_in(result), tensors_in(operation(*args, **kwargs)), strict=True):
                    old.data.copy_(new)


@contextmanager
def stand_in_gpu():
    """torch and Lightning see one GPU, which has no bf16."""
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "set_device": None,
        "mem_get_info": (16 << 30, 16 << 30),
        "get_device_name": "stand-in GPU",
        "get_device_capability": (7, 5),
        "get_arch_list": ["sm_75"],
        "is_bf16_supported": False,
        "is_current_stream_capturing": False,
        "get_rng_state": None,
        "set_rng_state": None,
        "get_rng_state_all": [],
        "manual_seed": None,
        "current_stream": SimpleNamespace(wait_stream=lambda stream: None),
        "Stream": SimpleNamespace(wait_stream=lambda stream: None),
        "stream": nullcontext(),
    }
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*pin_memory")
        for name, answer in answers.items():
            patch.setattr(torch.cuda, name, lambda *args, answer=answer, **kwargs: answer)
        patch.setattr(torch.cuda, "CUDAGraph", StandInGraph)
        patch.setattr(torch.cuda, "graph", lambda graph, **options: graph)
        patch.setattr(torch.accelerator, "synchronize", lambda device: None)
        patch.setattr(torch.accelerator, "is_available", lambda: False)
        patch.setattr(torch._C, "_cuda_clearCublasWorkspaces", lambda: None, raising=False)
        with StandInGPU() as device:
            yield device
