"""A model in eval mode, and the means to feed it."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from ltood.data.duplicates.identity import as_number
from ltood.data.images import ImageSet, digest
from ltood.data.loading.loaders import EvalLoader
from ltood.errors import InputError
from ltood.features.cache import FeatureCache
from ltood.features.embedded import Embedded, joined
from ltood.models.classifier import Classifier
from ltood.runtime import processes
from ltood.runtime.progress import progress

DIGESTS = "digests"  # travels with the outputs, between processes and through the cache
IMAGES_A_CACHE_FILE = 512  # a killed job loses no more than these


def weights_id(module: nn.Module, description: str) -> str:
    weights = (digest(tensor.float().cpu().numpy().tobytes()) for tensor in module.state_dict().values())
    return digest(description.encode(), *weights).hex()


def model_id(model: Classifier) -> str:
    """Equal for the same weights, preprocessing and views. Fields that format 1 lacked count only where unusual."""
    usual = {"bits": (None, 16), "round_down": (False,)}
    fields = {key: value for key, value in asdict(model.preprocessing).items() if value not in usual.get(key, ())}
    description = f"Preprocessing({', '.join(f'{key}={value!r}' for key, value in fields.items())})"
    return weights_id(model, f"{description} and its mirror" if model.mirrors else description)


@dataclass
class Network:
    """Use it inside `evaluating`. With `caches`, the backbone's outputs go through the feature cache."""

    model: Classifier
    workers: int = 0
    caches: bool = False

    @property
    def device(self) -> torch.device:
        return self.model.mean.device

    def batches(self, images: ImageSet, action: str) -> Iterator[Tensor]:
        """All of the images on this process's device, as uint8 (N, 3, S, S)."""
        loader = EvalLoader(images, self.model.preprocessing, self.device, self.workers)
        return (batch.images for batch in progress(loader, f"{action} {images}", unit="batch"))

    def embed(self, images: ImageSet, logits: bool = True, everywhere: bool = False) -> Embedded | None:
        """Every process embeds its share. The first gets the result, or with `everywhere` all of them.

        Without `logits` those are dropped if the head can give them again: they can be larger than the features.
        """
        loader = EvalLoader(images, self.model.preprocessing, self.device, self.workers, *processes.rank_and_size())
        keeps_logits = logits or self.model.head.affine()[0] is None
        if self.caches:
            share = self._through_cache(images.take(slice(loader.share.start, loader.share.stop)), keeps_logits)
        else:
            share = (joined(list(self._run(loader, keeps_logits))), 0)
        shares = processes.gather_everywhere(share) if everywhere else processes.gather(share)
        if not shares:
            return None
        outputs = dict(joined([part for part, _ in shares]))
        digests = outputs.pop(DIGESTS).numpy()
        if len(bad := (~outputs["features"].sum(1).isfinite()).nonzero()):
            raise InputError(f"The model's features for {images.name(int(bad[0]))} contain NaN or infinity")
        return Embedded(outputs, images.labels, digests, images, images.groups, sum(cached for _, cached in shares))

    def _run(self, loader: EvalLoader, keeps_logits: bool) -> Iterator[dict[str, Tensor]]:
        run = self.model.look if keeps_logits else self.model
        for batch in progress(loader, f"Embedding {loader.images}", unit="batch"):
            if len(batch.images):
                yield _on_cpu(run(batch.images).named(), keeps_logits) | {DIGESTS: batch.digests}

    @cached_property
    def _cache(self) -> FeatureCache:
        model, architecture = self.model, self.model.architecture
        assert architecture is not None
        backbone = asdict(replace(architecture, num_classes=0))
        description = json.dumps([backbone, asdict(model.preprocessing), model.midlevel], sort_keys=True)
        return FeatureCache(weights_id(model.backbone, description))

    def _through_cache(self, images: ImageSet, keeps_logits: bool) -> tuple[dict[str, Tensor], int]:
        """The outputs, and how many images did not have to be embedded."""
        if not len(images):
            return {}, 0
        keys = np.array([as_number(key) for key in images.each(images.store.content_key, "Looking up")])
        found, outputs = self._cache.read(keys)
        missing = np.setdiff1d(np.arange(len(images)), found)
        parts = [outputs, *self._run_and_keep(images.take(missing), keys[missing])]
        order = torch.from_numpy(np.argsort(np.concatenate([found, missing])))
        stored = {name: values[order] for name, values in joined(parts).items()}
        with_head = self.model.from_features(stored["features"].to(self.device), None).named()
        return stored | _on_cpu(with_head, keeps_logits), len(found)

    def _run_and_keep(self, images: ImageSet, keys: np.ndarray) -> Iterator[dict[str, Tensor]]:
        if not len(images):
            return
        loader = EvalLoader(images, self.model.preprocessing, self.device, self.workers)
        pending: list[dict[str, Tensor]] = []
        start = end = 0
        for outputs in self._run(loader, keeps_logits=False):
            pending.append(outputs)
            end += len(outputs[DIGESTS])
            if end - start >= IMAGES_A_CACHE_FILE or end == len(images):
                self._cache.write(keys[start:end], part := joined(pending))
                yield part
                pending, start = [], end


def _on_cpu(outputs: dict[str, Tensor], keeps_logits: bool) -> dict[str, Tensor]:
    return {name: values.cpu() for name, values in outputs.items() if keeps_logits or name != "logits"}
