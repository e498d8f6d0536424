"""Detectors' processor time to fit and score on one thread, with synthetic long-tailed features.

pip install pytorch-ood==0.4.0
python benchmarks/detectors.py peer                     # beside pytorch-ood, at CIFAR-100-LT's size
python benchmarks/detectors.py defaults                 # the default detectors together, at that size
python benchmarks/detectors.py scale                    # time and memory at 1 and 10 times that size
python benchmarks/detectors.py imagenet [NAME ...]      # the same at ImageNet-LT's size
python benchmarks/detectors.py inaturalist [NAME ...]   # `frozen`'s detectors, fusion and geometry at 8,000 classes
python benchmarks/detectors.py fold                     # `frozen`'s detectors on one fold of 1,000 classes of 16 images
"""

import argparse
import logging
import multiprocessing
import resource
import statistics
import time
import warnings
from collections.abc import Callable

import torch
from tabulate import tabulate

import ltood
from ltood.data.splitting.longtail import long_tail_counts
from ltood.detectors import DEFAULT, Training
from ltood.metrics.geometry import geometry

FROZEN = ("guarded_msp", "msp", "energy", "hpm", "hpm_ratio", "knn")
SIZES = {"1x": (10847, 512, 100, 20000), "10x": (108470, 512, 100, 200000), "imagenet": (115846, 2048, 1000, 100000)}


def synthetic(count: int, width: int, classes: int, queries: int) -> tuple[torch.Tensor, ...]:
    torch.manual_seed(0)
    profile = torch.tensor(long_tail_counts(500, classes, 100))
    labels = torch.repeat_interleave(profile)[torch.arange(count) * profile.sum() // count]
    means = torch.randn(classes, width)
    features = torch.randn(count, width)
    asked = torch.randn(queries, width).relu_()
    for chunk, of in zip(features.split(4096), labels.split(4096), strict=True):
        chunk.add_(means[of]).relu_()
    return features, labels, means / width**0.5, torch.zeros(classes), asked


def best_of(work: Callable[[], object]) -> float:
    """The least processor time of up to 9 calls, within about 3 seconds."""
    times: list[float] = []
    while len(times) < 9 and sum(times) < 3:
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


@torch.no_grad()
def peer(names: list[str]) -> None:
    from pytorch_ood import detector as po

    z, y, w, b, q = synthetic(*SIZES["1x"])
    head = torch.nn.Linear(512, 100)
    head.load_state_dict({"weight": w, "bias": b})

    def on_features(make: Callable) -> Callable[[], object]:
        return lambda: make().fit_features(z, y).predict_features(q)

    def on_maps(make: Callable) -> Callable[[], object]:
        return lambda: make(lambda maps: head(maps.flatten(1))).predict_feature_maps(q[:, :, None, None].clone())

    cases: dict[str, tuple[dict[str, int], Callable[[], object]]] = {
        "mds": ({}, on_features(lambda: po.Mahalanobis(None))),
        "rmds": ({}, on_features(lambda: po.RMD(None))),
        "knn": ({"k": 50}, on_features(lambda: po.KNN(None, k=50))),
        "vim": ({"dim": 256}, on_features(lambda: po.ViM(None, 256, w, b))),
        "dice": ({}, on_features(lambda: po.DICE(None, w, b, 0.9))),
        "fdbd": ({}, on_features(lambda: po.fDBD(None, head))),
        "nci": ({}, on_features(lambda: po.NCI(None, head, 1e-4))),
        "react": ({}, on_maps(lambda h: po.ReAct(None, h).fit_feature_maps(z[:, :, None, None], y))),
        **{f"ash_{v}": ({}, on_maps(lambda h, v=v: po.ASH(None, h, f"ash-{v}", 0.9))) for v in "pbs"},
        "scale": ({}, on_maps(lambda h: po.SCALE(None, h, 0.85))),
        "openmax": ({}, lambda: po.OpenMax(None, 20, 3).fit_logits(head(z), y).predict_logits(head(q))),
        "gradnorm": ({}, lambda: torch.enable_grad()(po.GradNorm(head, lambda name: name == "weight").predict)(q)),
        "energy": ({}, lambda: po.EnergyBased(None).predict_logits(head(q))),
        "msp": ({}, lambda: po.MaxSoftmax(None).predict_logits(head(q))),
        "max_logit": ({}, lambda: po.MaxLogit(None).predict_logits(head(q))),
        "gen": ({}, lambda: po.GEN(None).predict_logits(head(q))),
        "nnguide": ({"k": 10}, on_features(lambda: po.NNGuide(None, head, 10))),
        "she": ({}, on_features(lambda: po.SHE(None, head))),
        "lts": ({}, lambda: po.LTS(None, head).predict_features(q)),
        "vra": ({}, lambda: po.VRA(None, head).fit_feature_maps(z, y).predict_feature_maps(q)),
        "kl_matching": ({}, lambda: po.KLMatching(None).fit_logits(head(z)).predict_logits(head(q))),
    }
    rows = []
    for name in names or cases:
        params, work = cases[name]
        ours = best_of(lambda n=name, p=params: ltood.create_detector(n, **p).fit(z, y, w, b).score(q))
        theirs = best_of(work)
        rows.append([name, 1000 * ours, 1000 * theirs, theirs / ours])
    print(
        tabulate(
            rows, ["Detector", "ltood, ms", "pytorch-ood, ms", "Times faster"], "github", ("", ".0f", ".0f", ".2f")
        )
    )
    print(f"Geometric mean: {statistics.geometric_mean(row[3] for row in rows):.2f} times faster")


def defaults(names: list[str]) -> None:
    z, y, w, b, q = synthetic(*SIZES["1x"])
    training = Training({"features": z, "midlevel": z.flip(1)}, y, w, b)
    rows = []
    for name in names or DEFAULT:
        start = time.process_time()
        ltood.create_detector(name).fit_on(training).score(q, midlevel=q)
        rows.append([name, time.process_time() - start])
    print(tabulate([*rows, ["all", sum(row[1] for row in rows)]], ["Detector", "s"], "github", ".2f"))


def measure(name: str, size: str, queries: int | None) -> tuple[float, float]:
    torch.set_num_threads(1)
    z, y, w, b, q = synthetic(*SIZES[size][:3], queries or SIZES[size][3])
    detector = ltood.create_detector(name)
    start = time.process_time()
    detector.fit(z, y, w, b, midlevel=z[:, :512]).score(q, midlevel=q[:, :512])
    return time.process_time() - start, peak_gb()


def scale(names: list[str], sizes: list[str], queries: int | None) -> None:
    """Each in a fresh process. Memory is that process's peak, with torch and the inputs."""
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        rows = [[name, *(x for size in sizes for x in pool.apply(measure, (name, size, queries)))] for name in names]
    print(tabulate(rows, ["Detector", *(f"{size}, {unit}" for size in sizes for unit in ("s", "GB"))], "github", ".2f"))


def peak_gb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def many_classes(names: list[str], classes: int, images: int, queries: int) -> None:
    """Fit to one `Training` and score, as a run does. Memory is the rise of the process's peak over the inputs."""
    torch.manual_seed(0)
    labels = torch.arange(images) * classes // images
    outputs = {"features": torch.randn(images, 384), "midlevel": torch.randn(images if "fusion" in names else 0, 768)}
    means = torch.randn(classes, 384)
    for chunk, of in zip(outputs["features"].split(4096), labels.split(4096), strict=True):
        chunk.add_(means[of])
    training = Training(outputs, labels, means / 384**0.5)
    asked = {"features": torch.randn(queries, 384), "midlevel": torch.randn(queries, 768)}
    inputs = peak_gb()
    rows = []
    for name in names:
        start = time.process_time()
        if name == "geometry":
            geometry(training, classes, {})
            fitted = time.process_time()
        else:
            detector = ltood.create_detector(name).fit_on(training)
            fitted = time.process_time()
            detector.score(**asked)
        rows.append([name, fitted - start, time.process_time() - fitted, peak_gb() - inputs])
    rows.append(["all", sum(row[1] for row in rows), sum(row[2] for row in rows), peak_gb() - inputs])
    print(tabulate(rows, ["", "Fit, s", f"{queries} scores, s", "Peak so far, GB"], "github", ".2f"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=("peer", "defaults", "scale", "imagenet", "inaturalist", "fold"))
    parser.add_argument("names", nargs="*")
    parser.add_argument("--queries", type=int, help="in place of the size's own")
    parser.add_argument("--images", type=int, default=400_000, help="the training images of `inaturalist`")
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    if options.what == "peer":
        peer(options.names)
    elif options.what == "defaults":
        defaults(options.names)
    elif options.what == "inaturalist":
        many_classes(options.names or ["geometry", "fusion", *FROZEN], 8000, options.images, options.queries or 1024)
    elif options.what == "fold":
        many_classes(options.names or list(FROZEN), 1000, 12_800, options.queries or 3200)
    else:
        names = options.names or ["hpm", "mds", "encore", "fusion"]
        scale(names, ["1x", "10x"] if options.what == "scale" else ["imagenet"], options.queries)
