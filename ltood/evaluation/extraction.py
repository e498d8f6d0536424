"""Running the frozen network over the images, once each."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from ltood.data.images import ImageSet, digest
from ltood.data.loaders import eval_batch_size, eval_batches
from ltood.data.module import LongTailData
from ltood.errors import InputError
from ltood.evaluation import processes
from ltood.evaluation.bank import Bank, Embedded
from ltood.models.classifier import Classifier, Output
from ltood.progress import progress


@contextmanager
def frozen(model: Classifier) -> Iterator[None]:
    """Eval mode and true float32, whatever the training uses; everything is put back afterwards."""
    modes, device = {module: module.training for module in model.modules()}, model.mean.device
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        with (
            torch.no_grad(),
            torch.autocast(device.type, enabled=False),
            torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False),
            torch.random.fork_rng([device] if device.type == "cuda" else []),
            torch.compiler.set_stance("force_eager") if _is_compiled(model) else nullcontext(),
        ):
            model.eval()
            yield
    finally:
        torch.set_float32_matmul_precision(precision)
        for module, mode in modes.items():
            module.training = mode


def _is_compiled(model: Classifier) -> bool:
    return getattr(model.backbone, "_compiled_call_impl", None) is not None or hasattr(model.backbone, "_orig_mod")


@contextmanager
def first_ranks_buffers(model: Classifier) -> Iterator[None]:
    """After a step each device has its own BatchNorm statistics; the checkpoint holds the first one's."""
    buffers = list(model.buffers()) if processes.rank_and_size()[1] > 1 else []
    own = [buffer.clone() for buffer in buffers]
    for buffer in buffers:
        dist.broadcast(buffer, src=0)
    try:
        yield
    finally:
        for buffer, values in zip(buffers, own, strict=True):
            buffer.copy_(values)


@dataclass
class Network:
    """A frozen model and the means to feed it."""

    model: Classifier
    workers: int = 0

    def batches(self, images: ImageSet, action: str, rank: int = 0, size: int = 1) -> Iterator[Tensor]:
        """One rank's share. It is whole batches, with no padding, so they are the same for any `size`."""
        preprocessing, device = self.model.preprocessing, self.model.mean.device
        step = eval_batch_size(preprocessing, device)
        spans = [range(start, min(start + step, len(images))) for start in range(0, len(images), step)]
        spans = spans[len(spans) * rank // size : len(spans) * (rank + 1) // size]
        batches = eval_batches(images, preprocessing, spans, device, self.workers)
        return iter(progress(batches, f"{action} {images}", total=len(spans), unit="batch"))

    def embed(self, images: ImageSet, logits: bool = True) -> Embedded | None:
        """Every process takes part; only the first gets the result."""
        outputs = []
        for batch in self.batches(images, "Embedding", *processes.rank_and_size()):
            output = self.model(batch)
            outputs.append((output if logits else output._replace(logits=output.logits[:, :0].clone())).to("cpu"))
        shares = [share for share in processes.gather(_joined(outputs)) if share is not None]
        if (out := _joined(shares)) is None:
            return None
        if len(bad := (~out.features.sum(1).isfinite()).nonzero()):
            raise InputError(f"The model's features for {images.name(int(bad[0]))} contain NaN or infinity")
        return Embedded(out.features, images.labels, out.logits if logits else None, *out[2:], images=images)


def _joined(outputs: list[Output]) -> Output | None:
    if len(outputs) < 2:
        return outputs[0] if outputs else None
    return Output._make(None if parts[0] is None else torch.cat(parts) for parts in zip(*outputs, strict=True))


def extract_bank(network: Network, data: LongTailData, with_ood_val: bool) -> Bank | None:
    model = network.model
    train, test = network.embed(data.train, logits=False), network.embed(data.test)
    val = network.embed(data.val) if data.val else None
    ood = {name: network.embed(images) for name, images in data.ood.items()}
    ood_val = {name: network.embed(images) for name, images in data.ood_val.items()} if with_ood_val else {}
    if train is None or test is None:
        return None
    bank = Bank(train, test, _present(ood), model.num_classes, val, _present(ood_val), *head_of(model))
    bank.provenance = model.provenance
    weights = (digest(tensor.float().cpu().numpy().tobytes()) for tensor in model.state_dict().values())
    bank.model_id = digest(repr(model.preprocessing).encode(), *weights).hex()
    seen, held_out = set(data.train.digests), {"val": data.val, "test": data.test}
    bank.copies = {k: [i for i, d in enumerate(s.digests) if d in seen] for k, s in held_out.items() if s}
    bank.describe(data.title, data.classes, data.ood_groups)
    return bank


def head_of(model: Classifier) -> tuple[Tensor | None, Tensor | None]:
    weight, bias = (None if part is None else part.detach().cpu() for part in model.head.affine())
    return weight, bias


def _present(sets: dict[str, Embedded | None]) -> dict[str, Embedded]:
    return {name: embedded for name, embedded in sets.items() if embedded}
