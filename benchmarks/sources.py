"""CPU time and memory of reading a source's rows in each format, and of decoding four very large images.

    python benchmarks/sources.py --rows 1000000

The image files are empty, as none is opened. Each reading runs in a process of its own, and its time is also given as
a multiple of the time that `os.walk` and one `os.stat` a file take over the same files.
"""

import argparse
import json
import multiprocessing
import os
import resource
import tarfile
import tempfile
import time
import zipfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from ltood.data.duplicates.identity import pixel_digest
from ltood.data.preprocessing import Preprocessing
from ltood.data.sources.source import open_source

CLASSES = 10
SOURCES = {
    "folder": "images",
    "list": "list.txt",
    "CUB's lists": "images.txt",
    "CSV": "plain.csv",
    "CSV, one-hot": "one_hot.csv",
    "CSV, bare ids": {"path": "ids.csv", "images": "images"},
    "JSON lines": "records.jsonl",
    "COCO": "coco.json",
    "Parquet": "images.parquet",
    "npz": "arrays.npz",
    "zip": "images.zip",
    "WebDataset": "shard.tar",
}


def write_sources(root: Path, count: int) -> None:
    rows = [(f"images/c{row % CLASSES}/i{row:07}.jpg", row % CLASSES) for row in range(count)]
    for label in range(CLASSES):
        (root / f"images/c{label}").mkdir(parents=True)
    for row, (path, _) in enumerate(rows):
        if row % 50_000 == 0:  # a file system allows only so many links to one file
            (original := root / path).touch()
        else:
            os.link(original, os.path.join(root, path))
    marks = [",".join(str(int(own == label)) for own in range(CLASSES)) for label in range(CLASSES)]
    texts = {
        "list.txt": ("", "{path} {label}"),
        "images.txt": ("", "{row} {path}"),
        "image_class_labels.txt": ("", "{row} {label}"),
        "plain.csv": ("path,label,patient\n", "{path},c{label},{group}"),
        "one_hot.csv": ("path," + ",".join(f"c{label}" for label in range(CLASSES)) + "\n", "{path},{marks}"),
        "ids.csv": ("id,label\n", "i{row:07},c{label}"),
        "records.jsonl": ("", '{{"file_name": "{path}", "label": "c{label}"}}'),
    }
    for name, (heading, line) in texts.items():
        lines = (
            line.format(path=path, label=label, row=row, group=row // 5, marks=marks[label])
            for row, (path, label) in enumerate(rows)
        )
        (root / name).write_text(heading + "\n".join(lines))
    coco = {
        "images": [{"id": row, "file_name": path, "location": row % 99} for row, (path, _) in enumerate(rows)],
        "annotations": [{"image_id": row, "category_id": label} for row, (_, label) in enumerate(rows)],
        "categories": [{"id": label, "name": f"c{label}"} for label in range(CLASSES)],
    }
    (root / "coco.json").write_text(json.dumps(coco))
    labels = np.arange(count) % CLASSES
    pq.write_table(pa.table({"image": [b"x"] * count, "label": labels}), root / "images.parquet")
    np.savez(root / "arrays.npz", images=np.zeros((count, 8, 8), np.uint8), labels=labels)
    with zipfile.ZipFile(root / "images.zip", "w") as archive:
        for path, _ in rows:
            archive.writestr(zipfile.ZipInfo(path), b"")
    write_shard(root / "shard.tar", labels.tolist())


def write_shard(file: Path, labels: list[int]) -> None:
    """Write one header many times, with other digits in its name and the checksum to match. `tarfile` is too slow."""
    label_file = tarfile.TarInfo("0000000.cls")
    label_file.size = 1
    headers = [member.tobuf(tarfile.USTAR_FORMAT) for member in (tarfile.TarInfo("0000000.jpg"), label_file)]
    with open(file, "wb") as shard:
        for row, label in enumerate(labels):
            digits = b"%07d" % row
            for header in headers:
                checksum = b"%06o" % (int(header[148:154], 8) + sum(digits) - sum(header[:7]))
                shard.write(digits + header[7:148] + checksum + header[154:])
            shard.write((b"%d" % label).ljust(512, b"\0"))
        shard.write(bytes(1024))


def stat_all(root: Path) -> None:
    for folder, _, names in os.walk(root / "images"):
        for name in names:
            os.stat(f"{folder}/{name}")


def read(root: Path, source: object, count: int) -> None:
    images = open_source(source, "data.train", root, labelled=True)
    assert len(images) == count and len(np.unique(images.labels)) == CLASSES


def write_large(root: Path) -> None:
    (root / "large").mkdir()
    for number in range(4):
        Image.new("RGBA", (8900, 8900), (9, 99, 199, 100)).save(root / f"large/{number}.png", compress_level=1)


def decode_large(root: Path) -> None:
    images = open_source("large", "data.aux", root, labelled=False)

    def crop_and_identify(row: int) -> tuple[np.ndarray, int]:
        image = images.store.open(row)
        return Preprocessing(224).crop(image), pixel_digest(image)

    list(images.each(crop_and_identify, "Decoding"))


def _cost(work: Callable[..., None], *arguments: object) -> tuple[float, float]:
    start = time.process_time()
    work(*arguments)
    return time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def cost(work: Callable[..., None], *arguments: object) -> tuple[float, float]:
    """Return the CPU seconds and the peak megabytes of `work` in a process of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_cost, work, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    count = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        cost(write_sources, root, count)
        baseline, _ = cost(stat_all, root)
        print(f"{count:,} rows; listing the files and one stat each takes {baseline:.1f} s", flush=True)
        for name, source in SOURCES.items():
            seconds, megabytes = cost(read, root, source, count)
            print(f"{name:<16}{seconds:6.1f} s {seconds / baseline:5.1f} x {megabytes:7,.0f} MB", flush=True)
        cost(write_large, root)
        print(f"Four transparent PNGs of 79 megapixels: {cost(decode_large, root)[1]:,.0f} MB")


if __name__ == "__main__":
    main()
