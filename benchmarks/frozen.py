"""The time of `ltood train --config frozen`, twice, beside the bare forward passes over the same images.

    python benchmarks/frozen.py FOLDER [options of train]

The runs are whole commands, start-up included, with an empty feature cache at first. The bare passes are timm's own
model on tensors that are ready in memory: a part of the images at the faster of two batch sizes, scaled to all of them.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import timm
import torch

from ltood.api.job.cluster import keep_freed_memory

BARE_IMAGES = 128


def train(folder: str, options: list[str], output: Path, cache: Path) -> float:
    command = [sys.executable, "-m", "ltood", "train", "--config", "frozen", "--data.train", folder, *options]
    start = time.perf_counter()
    subprocess.run(
        [*command, "--output", str(output)],
        env=os.environ | {"LTOOD_CACHE": str(cache)},
        check=True,
        capture_output=True,
    )
    return time.perf_counter() - start


@torch.no_grad()
def bare_seconds_an_image(name: str, size: int) -> float:
    keep_freed_memory()  # as ltood does
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = timm.create_model(name, pretrained=True, num_classes=0, img_size=size).eval().to(device)
    images = torch.randn(BARE_IMAGES, 3, size, size, device=device)
    model(images[:8]).cpu()
    times = []
    for batch_size in (8, 32):
        start = time.perf_counter()
        torch.cat([model(batch) for batch in images.split(batch_size)]).cpu()
        times.append((time.perf_counter() - start) / BARE_IMAGES)
    return min(times)


def main() -> None:
    folder, *options = sys.argv[1:]
    with tempfile.TemporaryDirectory() as scratch:
        first, second = (train(folder, options, Path(scratch, name), Path(scratch, "cache")) for name in "ab")
        results = json.loads(Path(scratch, "a/results.json").read_text())
        size = torch.load(Path(scratch, "a/model.ckpt"), weights_only=True)["ltood"]["preprocessing"]["size"]
    count = results["data"]["sizes"]["train"]
    bare = count * bare_seconds_an_image(results["settings"]["model.backbone"], size)
    print(f"{count:,} images on {results['cost']['device_name']}: bare forward passes {bare:.1f} s")
    print(f"first run {first:.1f} s, {first / bare:.2f} times that")
    print(f"second run {second:.1f} s, {second / first:.3f} of the first")


if __name__ == "__main__":
    main()
