"""Running a model over a run's images, once each, to give its bank."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from importlib.metadata import version

import numpy as np
import torch
from torch import Tensor, nn

from ltood.data.duplicates.identity import as_number, content_id
from ltood.data.duplicates.roles import without_copies
from ltood.data.images import ImageSet, digest
from ltood.data.loading.loaders import EvalLoader
from ltood.data.splitting.folds import ALWAYS_TRAINED, assign_folds
from ltood.data.splitting.make import aux_digests
from ltood.data.splitting.splits import Splits
from ltood.data.synthetic import made_up_images
from ltood.errors import InputError
from ltood.features.bank import Bank, data_id
from ltood.features.cache import FeatureCache
from ltood.features.embedded import Embedded
from ltood.models.classifier import Classifier
from ltood.provenance import Provenance
from ltood.runtime import processes
from ltood.runtime.progress import progress

DIGESTS = "digests"  # travels with the outputs, between processes and through the cache
IMAGES_A_CACHE_FILE = 512  # a killed job loses no more than these

Outputs = dict[str, Tensor]


def weights_id(module: nn.Module, description: str) -> str:
    """Return a digest of a module's weights and of a description."""
    weights = (digest(tensor.float().cpu().numpy().tobytes()) for tensor in module.state_dict().values())
    return digest(description.encode(), *weights).hex()


def model_id(model: Classifier) -> str:
    """Return a digest of the weights, preprocessing, views and plug-in code.

    What earlier formats lacked counts only where it is unusual, so that their models keep their ids.
    """
    usual = {"bits": (None, 16), "round_down": (False,)}
    fields = {key: value for key, value in asdict(model.preprocessing).items() if value not in usual.get(key, ())}
    description = f"Preprocessing({', '.join(f'{key}={value!r}' for key, value in fields.items())})"
    if model.architecture and model.architecture.code:
        description += json.dumps(sorted(model.architecture.code.values()))
    description += " in int8" * bool(model.int8)
    return weights_id(model, f"{description} and its mirror" if model.mirrors else description)


@dataclass
class Extractor:
    """Runs a model over sets of images. Use it inside `evaluating`.

    A frozen backbone's outputs go through the feature cache.
    """

    model: Classifier
    workers: int = 0

    @property
    def device(self) -> torch.device:
        return self.model.mean.device

    def batches(self, images: ImageSet, action: str) -> Iterator[Tensor]:
        """Yield all of the images on this process's device, as uint8 (N, 3, S, S)."""
        loader = EvalLoader(images, self.model.preprocessing, self.device, self.workers)
        return (batch.images for batch in progress(loader, f"{action} {images}", unit="batch"))

    def embed(self, images: ImageSet, logits: bool = True, everywhere: bool = False) -> Embedded | None:
        """Embed a set, each process its share. The first gets the result, or with `everywhere` all of them.

        Without `logits` those are dropped if the head can give them again: they can be larger than the features.
        """
        loader = EvalLoader(images, self.model.preprocessing, self.device, self.workers, *processes.rank_and_size())
        keeps_logits = logits or self.model.head.affine()[0] is None
        receives = everywhere or loader.rank == 0
        share = _Share(len(images), loader.share.start) if receives else _Share(len(loader.share), 0)
        cached = 0
        if self.cache:
            cached = self._through_cache(self.cache, images.take(list(loader.share)), share, keeps_logits)
        else:
            for rows, batch in self._run(loader, keeps_logits):
                share.put(rows, batch)
        outputs = share.outputs
        processes.collect_rows(outputs, loader.share, everywhere)
        cached = sum(processes.gather_everywhere(cached))
        if not receives:
            return None
        digests = outputs.pop(DIGESTS).numpy()
        if len(bad := (~outputs["features"].sum(1).isfinite()).nonzero()):
            raise InputError(f"The model's features for {images.name(int(bad[0]))} contain NaN or infinity")
        return Embedded(outputs, images.labels, digests, images, images.groups, cached)

    def _run(self, loader: EvalLoader, keeps_logits: bool) -> Iterator[tuple[np.ndarray, Outputs]]:
        """Yield each batch's rows in the loader's share, and its outputs."""
        run = self.model.look if keeps_logits else self.model
        done = 0
        for batch in progress(loader, f"Embedding {loader.images}", unit="batch"):
            if count := len(batch.images):
                named = run(batch.images).named()
                outputs = {name: values.cpu() for name, values in named.items() if keeps_logits or name != "logits"}
                yield np.arange(done, done + count), outputs | {DIGESTS: batch.digests}
                done += count

    @cached_property
    def cache(self) -> FeatureCache | None:
        """The cache of this backbone, with these weights, this code and this preprocessing."""
        model, architecture = self.model, self.model.architecture
        if model.provenance.probe is None or architecture is None:
            return None
        backbone = asdict(replace(architecture, num_classes=0, code=model.own_code()))
        description = json.dumps([backbone, asdict(model.preprocessing), model.midlevel], sort_keys=True)
        if model.int8:  # where its products round depends on the processor and the library
            description += f"{torch.backends.cpu.get_cpu_capability()} {version('onnxruntime')}"
        return FeatureCache(weights_id(model.backbone, description))

    def _through_cache(self, cache: FeatureCache, images: ImageSet, share: "_Share", keeps_logits: bool) -> int:
        """Fill this process's share, and return how many of its images did not have to be embedded."""
        keys = np.array([as_number(key) for key in images.each(images.store.content_key, "Looking up")])
        found, kept = cache.read(keys)
        share.put(found, kept)
        del kept
        missing = np.setdiff1d(np.arange(len(images)), found)
        whitening = self.model.whitening
        written, source = 0, "unwhitened" if whitening else "features"
        loader = EvalLoader(images.take(missing), self.model.preprocessing, self.device, self.workers)
        for rows, batch in self._run(loader, keeps_logits=False) if len(missing) else ():
            share.put(missing[rows], batch)
            done, of_backbone = rows[-1] + 1, batch.keys() & {source, "midlevel", DIGESTS}
            if done - written >= IMAGES_A_CACHE_FILE or done == len(missing):
                cache.write(keys[missing[written:done]], share.take(missing[written:done], of_backbone))
                written = done
        for start in range(0, len(images), IMAGES_A_CACHE_FILE):  # the rest is this head's, and is not cached
            rows = np.arange(len(images))[start : start + IMAGES_A_CACHE_FILE]
            features = share.take(rows, [source])[source].to(self.device)
            features = whitening(features) if whitening else features
            of_head = {"features": features, **self.model.further_outputs(features)}
            of_head |= {"logits": self.model.head.logits(features)} if keeps_logits else {}
            share.put(rows, {name: values.cpu() for name, values in of_head.items()})
        return len(found)


@dataclass
class _Share:
    """One process's outputs, in tensors of `count` rows of which its own begin at `start`. Joining would copy all."""

    count: int
    start: int
    outputs: Outputs = field(default_factory=dict)

    def put(self, rows: np.ndarray, part: Outputs) -> None:
        for name, values in part.items():
            if name not in self.outputs:
                self.outputs[name] = values.new_empty((self.count, *values.shape[1:]))
            self.outputs[name][torch.from_numpy(self.start + rows)] = values

    def take(self, rows: np.ndarray, names: Iterable[str]) -> Outputs:
        return {name: self.outputs[name][torch.from_numpy(self.start + rows)] for name in names}


def head_of(model: Classifier) -> tuple[Tensor | None, Tensor | None]:
    """Return a copy of the head's weight and bias, if it is affine."""
    weight, bias = (None if part is None else part.detach().cpu().clone() for part in model.head.affine())
    return weight, bias


def extract(extractor: Extractor, splits: Splits) -> Bank | None:
    """Run the network once over every image. All processes take part, and the first gets the bank.

    A large set's images are only now all decoded, so its remaining copies are left out here.
    """
    model, provenance = extractor.model, extractor.model.provenance
    splits = replace(splits, aux=None)
    found = {key: extractor.embed(images, logits=key != "train") for key, images in splits.by_key().items()}
    has_estimate = splits.ood_val or can_cross_validate(splits, provenance)
    made_up = extractor.embed(made_up_images()) if has_estimate else None
    sets = {key: embedded for key, embedded in found.items() if embedded is not None}
    if not sets:
        return None
    weight, bias = head_of(model)
    left_out = dict(splits.left_out)
    if provenance.exposure and provenance.exposure["left_out"]:
        left_out["aux"] = provenance.exposure["left_out"]
    bank = Bank(
        **splits.arranged(sets),
        left_out=left_out,
        name=splits.name,
        num_classes=splits.num_classes,
        classes=splits.classes,
        ood_groups=splits.ood_groups,
        held_out=splits.held_out,
        is_own_train=splits.changed_since_training is None,
        folds=_folds(splits, sets["train"]) if can_cross_validate(splits, provenance) else None,
        weight=weight,
        bias=bias,
        made_up=made_up,
        junk=splits.junk,
        provenance=provenance,
        model_id=model_id(model),
    )
    bank = without_copies(bank, aux_digests(provenance.trained_outliers))
    fingerprints = {key: fingerprint_of(embedded) for key, embedded in bank.ranked_sets().items()}
    return replace(bank, fingerprints=fingerprints, format1_id=_format1_id(bank))


def can_cross_validate(splits: Splits, provenance: Provenance) -> bool:
    """Return whether images of `train` can be scored by a head that was not fitted to them.

    A frozen backbone's head is fitted again without them if they are its own, and needs no new fit if they are new.
    Adapters cannot be, so only the images that they were kept from will do.
    """
    has_unseen = splits.unseen is not None and bool(splits.unseen.any())
    if provenance.probe is None or splits.changed_since_training:
        return provenance.probe is not None and has_unseen
    has_adapted = provenance.probe.get("adapted") and provenance.progress
    return not has_adapted or splits.folds is not None


def _folds(splits: Splits, train: Embedded) -> np.ndarray:
    """Return the recorded folds, or else draw some among the images that can be held out."""
    if splits.folds is not None:
        return splits.folds
    folds = np.full(len(train), ALWAYS_TRAINED)
    rows = slice(None) if splits.unseen is None else splits.unseen
    groups = None if train.groups is None else train.groups[rows]
    folds[rows] = assign_folds(train.backbone_output.numpy()[rows], train.labels[rows], groups)
    return folds


def fingerprint_of(embedded: Embedded) -> str:
    """Return a digest of a set's images and classes, in any order."""
    return content_id(embedded.digests, embedded.labels)


def _format1_id(bank: Bank) -> str | None:
    """Return the id that format 1 gave these sets, so that a report can put its runs beside this one.

    Those counted the copies, so there is none if a copy was left out.
    """
    ranked = bank.ranked_sets()
    if bank.test is None or ranked.keys() & bank.left_out.keys():
        return None
    return data_id({key: embedded.images.fingerprint() for key, embedded in ranked.items() if embedded.images})
