"""What each process of one job does: the files that it opens, its collectives and its memory. It needs no GPU.

    python benchmarks/ranks.py [--processes 8] [--images 640] [--epochs 4]

The processes train on made-up JPEGs that stream from disk, and then gather 328 MB of features. The last table is a
model of the scaling on GPUs, and no measurement: see docs/results.md.
"""

import argparse
import json
import os
import resource
import socket
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image

ROWS, WIDTH = 40_000, 2048  # of the features that are gathered
# ResNet-18 on CIFAR, on one H100 at a batch of 256: a step's milliseconds with a graph and without one.
GRAPHED, LAUNCHED = 256 / 47.4, 256 / 23.4
GRADIENT_GB = 0.045
LINKS = {8: (200, 0.05), 64: (40, 0.3)}  # assumed, by GPUs: a ring's GB a second, and its latency in milliseconds


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def be_one_process(folder: Path, args: list[str]) -> None:
    """Run `ltood train` with counters, and write them into the folder."""
    import torch

    from ltood import cli
    from ltood.methods import PCERM
    from ltood.runtime import processes

    counts: Counter[str] = Counter({"opens in the checks": 0, "opens in training": 0})
    phases = ["opens in the checks"]

    def count_opens(event: str, details: tuple[object, ...]) -> None:
        if event == "open" and str(details[0]).endswith(".jpg"):
            counts[phases[-1]] += 1

    def collectives() -> int:
        return torch.distributed.group.WORLD._get_sequence_number_for_group()

    def begin_step(method: PCERM, batch: tuple[list[torch.Tensor], ...], index: int) -> None:
        counts["images in training"] += len(batch[0][0])
        counts["collectives in steps"] -= collectives()

    def end_step(method: PCERM, *_: object) -> None:
        counts["collectives in steps"] += collectives()
        counts["steps"] += 1

    sys.addaudithook(count_opens)
    PCERM.on_train_epoch_start = lambda method: phases.append("opens in training")
    PCERM.on_train_batch_start, PCERM.on_train_batch_end = begin_step, end_step
    ends_epoch = PCERM.on_train_epoch_end
    PCERM.on_train_epoch_end = lambda method: (ends_epoch(method), phases.append("opens in the evaluation"))
    if status := cli.run("train", args):
        sys.exit(status)
    counts["peak MB"] = round(peak_megabytes())

    rank, size = processes.rank_and_size()
    own = range(rank * ROWS // size, (rank + 1) * ROWS // size)
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts anew
    before = _high_water()
    features = torch.empty(len(own) if rank else ROWS, WIDTH)
    features[: len(own)] = rank
    processes.collect_rows({"features": features}, own)
    counts["MB more to gather"] = round(_high_water() - before)
    (folder / f"{rank}.json").write_text(json.dumps(counts))


def _high_water() -> float:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return int(line.split()[1]) * 1024 / 1e6


def measure(count: int, folder: Path, images: int, epochs: int) -> list[dict[str, int]]:
    """Start the processes as a launcher would, each as a node of this one host, and return their counters."""
    rng = np.random.default_rng(0)
    for split, size in (("train", images), ("test", 40)):
        for index in range(size):
            (file := folder / split / f"class{index % 2}" / f"{index}.jpg").parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(rng.integers(256, size=(9, 12, 3), dtype=np.uint8)).resize((160, 120)).save(file)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    options = {
        "data": {"root": str(folder), "train": "train", "test": "test", "batch_size": 4 * count, "workers": 0},
        "model": {"backbone": "narrow", "backbone_args": {"widths": [8, 16]}, "image_size": 72},
        "trainer": {"accelerator": "cpu", "num_nodes": count, "max_epochs": epochs},
        "detectors": ["msp"],
        "wandb": {"mode": "disabled"},
        "output": str(folder / "run"),
    }
    (config := folder / "config.yaml").write_text(json.dumps(options))
    started = []
    for rank in range(count):
        place = {"NODE_RANK": str(rank), "LOCAL_RANK": "0", "OMP_NUM_THREADS": "1"}
        with (folder / f"{rank}.log").open("w") as log:
            command = [sys.executable, __file__, "--inside", str(folder), "--config", str(config)]
            started.append(subprocess.Popen(command, env=os.environ | address | place, stdout=log, stderr=log))
    if any([process.wait() for process in started]):  # noqa: C419  (every process is waited for)
        raise SystemExit("\n".join((folder / f"{rank}.log").read_text() for rank in range(count)))
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(count)]


def print_model() -> None:
    """Print the speed over one GPU's. A step takes its launches or its kernels, and then an average of gradients."""
    print("\nA model of ResNet-18 on CIFAR, as a multiple of one GPU's speed:")
    for gpus, (bandwidth, latency) in LINKS.items():
        average = latency + 1000 * 2 * GRADIENT_GB * (gpus - 1) / gpus / bandwidth
        same_batch = (GRAPHED / LAUNCHED, GRAPHED / (GRAPHED / gpus + average))
        print(
            f"{gpus} GPUs: at 256 images in all, {same_batch[0]:.1f} without graphs and at most {same_batch[1]:.1f} "
            f"with them; at 256 each, {gpus * GRAPHED / LAUNCHED:.1f} and {gpus * GRAPHED / (GRAPHED + average):.1f}"
        )


def main() -> None:
    if sys.argv[1:2] == ["--inside"]:
        be_one_process(Path(sys.argv[2]), sys.argv[3:])
        return
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--processes", type=int, default=8)
    parser.add_argument("--images", type=int, default=640)
    parser.add_argument("--epochs", type=int, default=4)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        found = measure(options.processes, Path(folder), options.images, options.epochs)
    for key in found[0]:
        print(f"{key:25}", *(f"{counts.get(key, 0):6}" for counts in found))
    misses = sum(counts["opens in training"] for counts in found) - options.images
    later = sum(counts["images in training"] for counts in found) - options.images
    print(f"Cache hits after each image's first use: {1 - misses / later:.1%}")
    gathered = found[0]["MB more to gather"] / (ROWS * WIDTH * 4e-6)
    print(f"The first process's memory for the gathering: {gathered:.2f} times the features")
    print_model()


if __name__ == "__main__":
    main()
