"""A run's model, detector and threshold as one file that needs no ltood."""

import copy
import io
import json
import logging
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode

from ltood import files
from ltood.detectors import ImageDetector
from ltood.errors import InputError, require
from ltood.models import int8
from ltood.serving import resizing
from ltood.serving.export_check import Runner, checked_gap
from ltood.serving.predictor import Predictor

METADATA_KEY = "ltood"
OUTPUTS = ("label", "score", "accepted", "confidence", "p_value")
MAX_ONNX_BYTES = 2**31 - 2**24  # a protocol buffer cannot pass 2 GB


def takes_any_size(predictor: Predictor) -> bool:
    """Return whether the model's resizing can go into the file."""
    return predictor.model.preprocessing.interpolation in resizing.FILTERS


class _InFloat32(TorchFunctionMode):
    """Gives float32 wherever float64 is asked for, which many accelerators and runtimes lack."""

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Sequence[object] = (), kwargs: Any = None
    ) -> Any:
        def narrowed(value: object) -> object:
            return torch.float32 if value is torch.float64 else value

        call: Any = Tensor.float if function is Tensor.double else function
        return call(*map(narrowed, args), **{name: narrowed(value) for name, value in (kwargs or {}).items()})


class _Exported(nn.Module):
    """The resizing and the module, with a plain tuple as the output: a program that loads it has no `Decision`."""

    def __init__(self, predictor: Predictor, outputs: Sequence[str], keeps_int8: bool) -> None:
        super().__init__()
        self.module = copy.deepcopy(predictor.module).float()
        if not keeps_int8:
            self.module.classifier.leave_int8()
        self.resizes = takes_any_size(predictor)
        self.count = len(outputs)
        self.knots, self.p_values = (nn.Buffer(torch.tensor(part).float()) for part in predictor.p_values)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        model = self.module.classifier
        with _InFloat32():
            images = resizing.cropped(images, model.preprocessing) if self.resizes else images
            output = model.look(images)
            decision = self.module.decide(images, output)
        if self.count == len(decision):
            return tuple(decision)
        below = (self.knots < decision.score[:, None]).sum(1)
        return *decision, output.class_logits.softmax(1).amax(1), self.p_values[below]


def write_model(predictor: Predictor, path: Path, outputs: Sequence[str] = OUTPUTS[:3]) -> float:
    """Write `path`, an .onnx or a .pt2, if it answers as `predictor` does. Return the scores' largest gap."""
    kind = path.suffix.lower()
    others = "Choose another with --detector."
    require(
        not isinstance(predictor.detector, ImageDetector),
        f"{predictor.label} runs the network itself, with gradients or hooks, so it cannot be exported. {others}",
    )
    size, free = predictor.model.preprocessing.size, (0, 2, 3) if takes_any_size(predictor) else (0,)
    example = torch.zeros(2, 3, *((size + 5, size + 9) if len(free) > 1 else (size, size)), dtype=torch.uint8)
    metadata = json.dumps(_description(predictor, outputs))
    try:
        with _quietly(), torch.no_grad():
            module = _Exported(predictor, outputs, keeps_int8=kind == ".onnx").eval()
            shapes = dict.fromkeys(free, torch.export.Dim.DYNAMIC)
            program = torch.export.export(module, (example,), dynamic_shapes=(shapes,))
            if kind == ".onnx":
                content, run = _as_onnx(program, metadata, outputs, free, module.module.classifier.int8)
            else:
                content, run = _as_pt2(program, metadata)
            difference = checked_gap(predictor, run, len(free) > 1, in_float32=kind != ".onnx")
    except InputError:
        raise
    except Exception as error:  # the exporters raise many kinds
        while error.__cause__ is not None and isinstance(error.__cause__, Exception):
            error = error.__cause__
        cause = next(iter(str(error).strip().splitlines()), "")[:300]
        raise InputError(
            f"This model with {predictor.label} cannot be exported as {kind} "
            f"({type(error).__name__}: {cause}). {others}"
        ) from error
    files.write(path, content)
    return difference


def is_exported(path: Path) -> bool:
    """Return whether `write_model` wrote this file, as its metadata shows. Nothing in the file is run."""
    import onnx
    from google.protobuf.message import DecodeError

    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return any(name.endswith(f"/extra/{METADATA_KEY}") for name in archive.namelist())
    with suppress(DecodeError):
        return any(entry.key == METADATA_KEY for entry in onnx.load_from_string(path.read_bytes()).metadata_props)
    return False


def _description(predictor: Predictor, outputs: Sequence[str]) -> dict[str, object]:
    """Return what a program needs besides the graph, which itself resizes and normalises."""
    sizes = "H, W), of any size" if takes_any_size(predictor) else "size, size), resized and cropped"
    return {
        "classes": predictor.classes,
        "preprocessing": asdict(predictor.model.preprocessing),
        "detector": predictor.label,
        "keep": predictor.operating_point["keep"],
        "max_error": predictor.operating_point.get("max_error"),
        "threshold": predictor.operating_point["value"],
        "input": f"images: RGB, uint8 (N, 3, {sizes}, not normalised",
        "outputs": list(outputs),
        "model": predictor.name,
        "model_id": predictor.results["model_id"],
    }


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence logs, warnings and standard error, since the exporters print whole graphs when they fail."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


def _as_pt2(program: ExportedProgram, metadata: str) -> tuple[bytes, Runner]:
    """Return the bytes of a torch.export file, and a function that runs them."""
    buffer = io.BytesIO()
    for node in program.graph.nodes:  # they would tell everyone the paths of this machine
        node.meta.pop("stack_trace", None)
    torch.export.save(program, buffer, extra_files={METADATA_KEY: metadata})
    loaded = torch.export.load(io.BytesIO(buffer.getvalue())).module()
    return buffer.getvalue(), lambda images: [values.numpy() for values in loaded(torch.from_numpy(images))]


def _as_onnx(
    program: ExportedProgram,
    metadata: str,
    outputs: Sequence[str],
    free: Sequence[int],
    backbone: int8.Int8Backbone | None,
) -> tuple[bytes, Runner]:
    """Return the bytes of an ONNX file, and a function that runs them. `free` are the input's axes of any length."""
    import onnxruntime

    size = sum(tensor.nbytes for tensor in program.state_dict.values())
    require(size < MAX_ONNX_BYTES, f"The model takes {size / 1e9:.1f} GB, too much for one ONNX file; export a .pt2")
    names = {
        "input_names": ["images"],
        "output_names": outputs,
        "dynamic_shapes": ({axis: "NCHW"[axis] for axis in free},),
    }
    converted = torch.onnx.export(program, **names, opset_version=int8.OPSET, verbose=False)  # type: ignore[arg-type]
    assert converted is not None
    for node in converted.model.graph.all_nodes():  # as above
        node.metadata_props.clear()
    converted.model.metadata_props[METADATA_KEY] = metadata
    converted.model.opset_imports.pop("ltood", None)
    model = converted.model_proto
    for place in model.graph.node:
        if backbone and place.op_type == int8.PLACEHOLDER:
            place.CopyFrom(backbone.node(place.input[0], list(place.output)))
    content = model.SerializeToString()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    return content, lambda images: session.run(None, {"images": images})
