"""Training steps as CUDA graphs. On small images a GPU otherwise waits for Python to launch each of 400 kernels."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar, cast

import timm
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn

from ltood.data.loading.loaders import Batch
from ltood.data.loading.resident import MAX_SIDE
from ltood.errors import require
from ltood.methods.engine.trainer_settings import callbacks_of, class_path_of
from ltood.models.networks import NETWORKS
from ltood.settings import only_watches

if TYPE_CHECKING:
    from ltood.methods.base import Method

Result = TypeVar("Result")
Gradients = list[tuple[nn.Parameter, Tensor | None]]
BUSY_BATCH = 512  # small images a step that keep a large GPU busy without a graph


class Replay:
    """Runs `function(*inputs)` once for each new `key`, records it the second time, and from then on replays that.

    A replay repeats the kernels, with new inputs and new random numbers, and runs none of the function's Python. So
    `key` must hold whatever else that Python depends on. Each replay overwrites the outputs of the one before.
    """

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._key: object = None
        self._graph: torch.cuda.CUDAGraph | None = None
        self._inputs: list[Tensor] = []
        self._outputs: object = None

    def __call__(self, function: Callable[..., Result], key: object, inputs: Sequence[Tensor]) -> Result:
        key = (key, [tensor.shape for tensor in inputs])
        if key != self._key:
            self._key, self._graph, self._outputs = key, None, None
            return self._warm_up(function, inputs)
        if self._graph is None:
            self._graph = torch.cuda.CUDAGraph()
            self._inputs = [tensor.clone() for tensor in inputs]
            with torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"):
                self._outputs = function(*self._inputs)
        torch._foreach_copy_(self._inputs, list(inputs))
        self._graph.replay()
        return cast(Result, self._outputs)

    def _warm_up(self, function: Callable[..., Result], inputs: Sequence[Tensor]) -> Result:
        """Run the function on the recording's stream. cuDNN and cuBLAS cannot set themselves up while it records."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            outputs = function(*inputs)
        torch.cuda.current_stream().wait_stream(self._stream)
        return outputs


class ReplayedLoss:
    """A method's loss with its backward pass, as one graph.

    On several devices the graph also joins the gradients into one tensor, which is averaged outside it, as torch's
    notes on CUDA graphs advise where the collectives are not to be recorded. That takes DDP's place.
    """

    def __init__(self, method: "Method") -> None:
        self._method = method
        self._replay = Replay()
        self._gradients: Gradients = []
        self._joined: Tensor | None = None

    def __call__(self, batch: Batch) -> Tensor:
        method, views = self._method, len(batch.views)

        def both_passes(labels: Tensor, *images: Tensor) -> tuple[Tensor, Gradients, Tensor | None]:
            method.zero_grad()
            loss = method.loss(Batch(list(images[:views]), labels, (*images, None)[views], batch.cropped))
            with torch.autocast(method.device.type, enabled=False):
                loss.backward()
            gradients = [(parameter, parameter.grad) for parameter in method.parameters()]
            devices = method.trainer.world_size
            gradients, joined = _in_one_tensor(gradients, devices) if devices > 1 else (gradients, None)
            return loss.detach(), gradients, joined

        inputs = [batch.labels, *batch.views, *([] if batch.aux is None else [batch.aux])]
        loss, self._gradients, self._joined = self._replay(both_passes, method.phase(), inputs)
        return loss.clone()

    def backward(self) -> None:
        """Give each parameter the gradient that the last replay worked out."""
        if self._joined is not None:
            torch.distributed.all_reduce(self._joined)
        for parameter, gradient in self._gradients:
            parameter.grad = gradient


def _in_one_tensor(gradients: Gradients, devices: int) -> tuple[Gradients, Tensor]:
    """Return this device's share of the gradients as views of one tensor, laid out as the parameters are, and that."""
    present = [(parameter, gradient) for parameter, gradient in gradients if gradient is not None]
    joined = present[0][1].new_empty(sum(parameter.numel() for parameter, _ in present))
    parts = joined.split([parameter.numel() for parameter, _ in present])
    views = {p: part.as_strided(p.shape, p.stride()) for (p, _), part in zip(present, parts, strict=True)}
    torch._foreach_copy_(list(views.values()), [gradient for _, gradient in present])
    return [(parameter, views.get(parameter)) for parameter, _ in gradients], joined.div_(devices)


class ReplaySteps(Callback):
    """Turns a method's steps into CUDA graphs for one training, where `uses_graphs` says so."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if uses_graphs(method := cast("Method", pl_module), trainer):
            method.replayed_loss = ReplayedLoss(method)
            trainer.strategy.model = method  # without DDP, which has by now given every device the same weights
            if hasattr(optimizer := trainer.optimizers[0], "replay"):  # Muon; torch's own are fused
                optimizer.replay = Replay()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if cast("Method", pl_module).replayed_loss and trainer.world_size > 1:
            for buffer in pl_module.buffers():  # as DDP does: the first device's statistics are the ones that count
                torch.distributed.broadcast(buffer, src=0)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        cast("Method", pl_module).replayed_loss = None


def uses_graphs(method: "Method", trainer: Trainer) -> bool:
    """Return whether to use CUDA graphs. By default they are used on one GPU, where all of a step's code is known."""
    require_possible_graphs(method, trainer)
    if method.cuda_graph is not None or _obstacle(method, trainer) or trainer.world_size > 1:
        return bool(method.cuda_graph)
    return (
        method.preprocessing.size <= MAX_SIDE  # larger images keep a GPU busy, and a graph would hold their memory
        and class_path_of(method).startswith("ltood.methods.")
        and (method.backbone in NETWORKS or type(method.classifier.backbone) is timm.models.ResNet)
        and all(only_watches(class_path_of(callback)) for callback in callbacks_of(trainer))
        and not _has_hooks(method)
    )


def slower_than_one(method: "Method", trainer: Trainer, batch_size: int) -> str | None:
    """Return a warning if the training would be quicker on one of its devices than on all of them."""
    devices, each = trainer.world_size, batch_size // trainer.world_size
    if devices == 1 or method.preprocessing.size > MAX_SIDE or each >= BUSY_BATCH or method.cuda_graph:
        return None
    remedy = ", or try --model.cuda_graph true" if _obstacle(method, trainer) is None else ""
    return (
        f"Expect {devices} devices to be slower than one here, while the cost counts them all: {each} small images a "
        f"step are too few to keep a device busy. Give each a run of its own with `ltood compare --parallel`{remedy}."
    )


def require_possible_graphs(method: "Method", trainer: Trainer) -> None:
    """Refuse `model.cuda_graph true` where no graph can be recorded."""
    obstacle = _obstacle(method, trainer)
    require(not (method.cuda_graph and obstacle), f"model.cuda_graph {obstacle}; leave it unset")


def _obstacle(method: "Method", trainer: Trainer) -> str | None:
    if trainer.strategy.root_device.type != "cuda":
        return "needs training on a GPU"
    if trainer.world_size > 1 and any(isinstance(module, nn.SyncBatchNorm) for module in method.modules()):
        return "does not work with sync_batchnorm"
    if trainer.accumulate_grad_batches > 1 or trainer.precision == "16-mixed":
        return "works with neither accumulate_grad_batches nor 16-mixed, which change the backward pass"
    if method.compile_mode or trainer._detect_anomaly:
        return "works with neither model.compile nor detect_anomaly"
    return None


def _has_hooks(model: nn.Module) -> bool:
    """Return whether the model has hooks, such as those of `wandb.watch`. A replay would not call them."""
    on_modules = (m._forward_hooks or m._forward_pre_hooks or m._backward_hooks for m in model.modules())
    return any(on_modules) or any(parameter._backward_hooks for parameter in model.parameters())
