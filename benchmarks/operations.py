"""How many operations one training step of a recipe gives to the device. Without a CUDA graph, a GPU waits for each.

    python benchmarks/operations.py [--config cifar100_lt_fast]

They are counted at torch's dispatcher, on a CPU and in bf16. One operation on a list of tensors counts once, though a
GPU may launch a kernel for each tensor in it. Views and allocations launch nothing, but they take the host's time.
"""

import argparse
from collections import Counter
from typing import Any

import torch
from tabulate import tabulate
from torch.utils._python_dispatch import TorchDispatchMode

import ltood
from ltood.api.config.parser import RunConfig
from ltood.data.loading.loaders import Batch
from ltood.methods import Method

PARTS = ("Augmentation", "Forward", "Backward", "Optimiser")


class Count(TorchDispatchMode):
    """Counts under the name in `part`."""

    def __init__(self) -> None:
        super().__init__()
        self.part = PARTS[0]
        self.computing = Counter[str]()
        self.free = Counter[str]()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_free = function.is_view or function.__name__.startswith(("_unsafe_view", "empty", "new_empty"))
        (self.free if is_free else self.computing)[self.part] += 1
        return function(*args, **(kwargs or {}))


def count_step(method: Method, optimizer: torch.optim.Optimizer, batch: Batch) -> Count:
    optimizer.zero_grad()
    count = Count()
    with count, method.classifier.backbone.register_forward_pre_hook(lambda *_: setattr(count, "part", "Forward")):
        with torch.autocast("cpu", torch.bfloat16):
            loss = method.loss(batch)
        count.part = "Backward"
        loss.backward()
        count.part = "Optimiser"
        optimizer.step()
    return count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--config", default="cifar100_lt_fast", help="a recipe with no outliers (%(default)s)")
    method = RunConfig(["--config", parser.parse_args().config]).model
    method.prepare(ltood.LongTailData(train="digits:train", test="digits:test"))
    size = method.preprocessing.size
    batch = Batch([torch.zeros(4, size, size, 3, dtype=torch.uint8).permute(0, 3, 1, 2)], torch.arange(4), None, False)
    optimizer = method.optimizer_config.build(method, method.classifier.backbone, [], fused=False, bf16=True)
    count_step(method, optimizer, batch)  # the first step also makes the optimiser's state
    count = count_step(method, optimizer, batch)
    kinds = {"Operations that compute": count.computing, "Views and allocations": count.free}
    rows = [[kind, *(counts[part] for part in PARTS), counts.total()] for kind, counts in kinds.items()]
    print(tabulate(rows, ["", *PARTS, "All"], "github"))


if __name__ == "__main__":
    main()
