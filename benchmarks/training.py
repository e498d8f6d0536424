"""Training images per second: ltood beside a stock loop, and beside a bare loop of its own kernels.

    python benchmarks/training.py [--backbone resnet18] [--batch_size 256] [--steps N]

All three have the same model, batch, augmentation and optimiser (SGD). It uses the GPU if there is one.
"""

import argparse
import itertools
import logging
import os
import statistics
import time
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, Trainer
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

import ltood
from ltood.api.job.cluster import keep_freed_memory
from ltood.data.images import ImageSet, Pixels
from ltood.data.loading.augment import Augment
from ltood.data.loading.loaders import TrainLoader
from ltood.methods import PCERM
from ltood.methods.engine.optimizers import OptimizerConfig
from ltood.runtime.devices import default_precision, device_name

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
STRENGTH, WARM_UP, PRECISION = 0.4, 20 if GPU else 2, default_precision(DEVICE.type)


def now() -> float:
    if GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


class WeakerTrivialAugment(transforms.TrivialAugmentWide):
    """torchvision's, with ltood's operations and strength."""

    def _augmentation_space(self, num_bins: int) -> dict[str, Any]:
        space = super()._augmentation_space(num_bins)
        del space["Equalize"]
        kept = round(STRENGTH * num_bins)
        return {name: (steps[:kept] if steps.ndim else steps, signed) for name, (steps, signed) in space.items()}


class Stock(Dataset[Any]):
    def __init__(self, pixels: np.ndarray, labels: np.ndarray) -> None:
        self.pixels, self.labels, plain = pixels, labels, ltood.Preprocessing(32)
        self.transform = transforms.Compose(
            [
                transforms.RandomCrop(32, 4, padding_mode="symmetric"),
                transforms.RandomHorizontalFlip(),
                WeakerTrivialAugment(interpolation=transforms.InterpolationMode.BILINEAR),
                transforms.ToTensor(),
                transforms.Normalize(plain.mean, plain.std),
            ]
        )

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> Any:
        return self.transform(Image.fromarray(self.pixels[index])), self.labels[index]


def timed(method: PCERM, batches: Iterable[Any], loss: Callable[[Any], torch.Tensor], steps: int) -> float:
    optimizer = method.optimizer_config.build(method, method.classifier.backbone, [], fused=GPU)
    endless = itertools.chain.from_iterable(itertools.repeat(batches))
    for step, batch in enumerate(itertools.islice(endless, WARM_UP + steps)):
        if step == WARM_UP:
            start = now()
        optimizer.zero_grad()
        loss(batch).backward()
        optimizer.step()
    return now() - start


def stock_loop(method: PCERM, data: ltood.LongTailData, steps: int) -> float:
    model = method.to(DEVICE, memory_format=torch.contiguous_format).classifier
    images, workers = Stock(data.train.store.array, data.train.labels), min(os.cpu_count() or 1, 8)
    loader = DataLoader(
        images, data.batch_size, True, num_workers=workers, pin_memory=GPU, drop_last=True, persistent_workers=True
    )

    def loss(batch: Any) -> torch.Tensor:
        x, y = (part.to(DEVICE, non_blocking=True) for part in batch)
        return torch.nn.functional.cross_entropy(model.head(model.backbone(x)) + method.log_prior, y)

    return timed(method, loader, loss, steps)


def bare_loop(method: PCERM, data: ltood.LongTailData, steps: int) -> float:
    loader = TrainLoader(data.train, None, method.preprocessing, data.batch_size, lambda: (0, 0), device=DEVICE)
    autocast = torch.autocast(DEVICE.type, torch.bfloat16, enabled=PRECISION == "bf16-mixed")
    return timed(method.to(DEVICE), loader, autocast(method.loss), steps)


def ltood_loop(method: PCERM, data: ltood.LongTailData, steps: int) -> float:
    marks = []

    class Mark(Callback):
        def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
            if trainer.global_step in (WARM_UP, WARM_UP + steps):
                marks.append(now())

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    callbacks = [ltood.TrainingCost(), Mark()]
    trainer = Trainer(
        accelerator=DEVICE.type, devices=1, precision=PRECISION, max_steps=WARM_UP + steps, callbacks=callbacks, **quiet
    )
    trainer.fit(method, datamodule=data)
    return marks[1] - marks[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backbone", default="resnet18" if GPU else "narrow")
    parser.add_argument("--batch_size", type=int, default=256 if GPU else 128)
    parser.add_argument("--steps", type=int, default=400 if GPU else 25)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--compile", help="a torch.compile mode for the two fast loops")
    options = parser.parse_args()
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    keep_freed_memory()  # for all three alike
    torch.backends.cudnn.benchmark = True
    pixels = np.random.default_rng(0).integers(256, size=(10847, 32, 32, 3), dtype=np.uint8)
    images = ImageSet.whole(Pixels("noise", pixels), np.arange(len(pixels)) % 100)
    unseen = ImageSet.whole(Pixels("other noise", 255 - pixels[:100]), np.arange(100))
    rates: dict[Any, list[float]] = {stock_loop: [], bare_loop: [], ltood_loop: []}
    for _, loop in itertools.product(range(options.rounds), rates):
        recipe = {"optimizer": OptimizerConfig("sgd", 0.01, 5e-4), "augment": Augment(trivial=STRENGTH)}
        recipe |= {
            "compile": None if loop is stock_loop else options.compile,
            "cuda_graph": GPU and not options.compile,
        }
        method = PCERM(backbone=options.backbone, **recipe)
        method.prepare(data := ltood.LongTailData(train=images, test=unseen, batch_size=options.batch_size))
        rates[loop].append(options.steps * options.batch_size / loop(method, data, options.steps))
    stock, bare, ours = map(statistics.median, rates.values())
    print(f"{options.backbone}, batch {options.batch_size}, {device_name(DEVICE)}, {PRECISION}")
    print(f"images/s, median of {options.rounds}: stock {stock:.0f}, bare {bare:.0f}, ltood {ours:.0f}")
    print(f"ltood / stock: {ours / stock:.2f}; ltood's step time / bare: {bare / ours:.2f}")


if __name__ == "__main__":
    main()
