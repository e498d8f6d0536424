"""Run by test_processes.py. It compares DDP's gradient with a plain one over random class sizes, batches and taus.

They are equal where no layer mixes images: with LayerNorm, or BatchNorm in eval mode. BatchNorm in training
uses each device's own statistics, so the last case must differ. Augmentation is off: each rank draws its own.
"""

import copy

import numpy as np
import torch
from lightning.pytorch import Callback, Trainer, seed_everything

import ltood
from ltood.api.job import cluster
from ltood.data.images import ImageSet, Pixels
from ltood.data.loading.augment import Augment
from ltood.data.loading.loaders import TrainLoader
from ltood.methods import PCERM


class Compare(Callback):
    def __init__(self, model, data, tau):
        self.model, self.data, self.tau = model, data, tau

    def on_before_optimizer_step(self, trainer, method, optimizer):
        data = self.data
        batch = next(
            iter(TrainLoader(data.train, None, method.preprocessing, data.batch_size, lambda: (0, 0), seed=method.seed))
        )
        prior = torch.bincount(torch.from_numpy(data.train.labels)) / len(data.train)
        logits = self.model(batch.views[0]).logits + self.tau * prior.log()
        torch.nn.functional.cross_entropy(logits, batch.labels).backward()
        plain, ddp = (torch.cat([p.grad.flatten() for p in m.parameters()]) for m in (self.model, method.classifier))
        if trainer.is_global_zero:
            print("equal" if (plain - ddp).norm() < 1e-4 * plain.norm() else "differs", flush=True)


for seed, (backbone, batch_norm_trains) in enumerate([("test_vit", False), ("narrow", False)] * 3 + [("narrow", True)]):
    seed_everything(seed, verbose=False)
    rng = np.random.default_rng(seed)
    labels = np.repeat(np.arange(4), rng.integers(4, 30, size=4))
    train, test = (
        ImageSet.whole(Pixels("noise", pixels), labels)
        for pixels in rng.integers(256, size=(2, len(labels), 32, 32, 3), dtype=np.uint8)
    )
    data = ltood.LongTailData(train=train, test=test, batch_size=2 * int(rng.integers(2, 8)))
    method = PCERM(tau := rng.random(), backbone=backbone, augment=Augment("none", flip=False, trivial=0))
    method.prepare(data)
    method.classifier.train(batch_norm_trains)
    compare = Compare(copy.deepcopy(method.classifier), data, tau)
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = Trainer(accelerator="cpu", devices=2, max_steps=1, callbacks=[compare], **quiet)
    assert hasattr(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor")  # what the next line replaces
    cluster.skip_sigterm_broadcast(trainer)
    trainer.fit(method, datamodule=data)
