"""A run's model, detector and threshold as one file that needs no ltood."""

import io
import json
import logging
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from ltood import files
from ltood.data.synthetic import made_up_images
from ltood.detectors import ImageDetector
from ltood.errors import InputError, require
from ltood.runtime.inference import evaluating
from ltood.serving.openset import Decision, OpenSetClassifier
from ltood.serving.predictor import Predictor

METADATA_KEY = "ltood"
BATCH_SIZES = (1, 3, 8)  # the file is tried at each, and traced at none of them
TOLERANCE = 0.005  # of a score, as a share of the spread of the known images' scores
MAX_ONNX_BYTES = 2**31 - 2**24  # a protocol buffer cannot pass 2 GB

Runner = Callable[[np.ndarray], list[np.ndarray]]


class _Exported(nn.Module):
    """The module with a plain tuple as its output, since a program that loads the file does not know `Decision`."""

    def __init__(self, module: OpenSetClassifier) -> None:
        super().__init__()
        self.module = module

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.module(images))


def write_model(predictor: Predictor, path: Path) -> float:
    """Write `path`, an .onnx or a .pt2, if it answers as `predictor` does. Return the scores' largest gap."""
    kind = path.suffix.lower()
    others = "Choose another with --detector."
    require(
        not isinstance(predictor.detector, ImageDetector),
        f"{predictor.label} runs the network itself, with gradients or hooks, so it cannot be exported. {others}",
    )
    size = predictor.model.preprocessing.size
    example = torch.zeros(2, 3, size, size, dtype=torch.uint8)
    metadata = json.dumps(_description(predictor))
    try:
        with _quietly(), torch.no_grad():
            program = torch.export.export(
                _Exported(predictor.module).eval(), (example,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)
            )
            content, run = (_as_onnx if kind == ".onnx" else _as_pt2)(program, metadata)
            difference = _checked_gap(predictor, run)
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


def _description(predictor: Predictor) -> dict[str, object]:
    """Return what a program needs besides the graph, which itself subtracts the mean and divides by the std."""
    return {
        "classes": predictor.classes,
        "preprocessing": asdict(predictor.model.preprocessing),
        "detector": predictor.label,
        "keep": predictor.operating_point["keep"],
        "threshold": predictor.operating_point["value"],
        "input": "images: RGB, uint8 (N, 3, size, size), resized and cropped but not normalised",
        "outputs": list(Decision._fields),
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


def _as_onnx(program: ExportedProgram, metadata: str) -> tuple[bytes, Runner]:
    """Return the bytes of an ONNX file, and a function that runs them."""
    import onnxruntime

    size = sum(tensor.nbytes for tensor in program.state_dict.values())
    require(size < MAX_ONNX_BYTES, f"The model takes {size / 1e9:.1f} GB, too much for one ONNX file; export a .pt2")
    converted = torch.onnx.export(
        program, input_names=["images"], output_names=Decision._fields, dynamic_shapes=({0: "N"},), verbose=False
    )
    assert converted is not None
    for node in converted.model.graph.all_nodes():  # as above
        node.metadata_props.clear()
    converted.model.metadata_props[METADATA_KEY] = metadata
    content = converted.model_proto.SerializeToString()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    return content, lambda images: session.run(None, {"images": images})


def _checked_gap(predictor: Predictor, run: Runner) -> float:
    """Refuse a file that does not answer as `predictor` does on made-up images. Return the scores' largest gap."""
    probes = made_up_images().spread(sum(BATCH_SIZES))
    seen = list(predictor.look_at(map(probes.open, range(len(probes)))))
    images = np.ascontiguousarray(np.array([one.pixels for one in seen]).transpose(0, 3, 1, 2))
    batches = np.split(images, np.cumsum(BATCH_SIZES)[:-1])
    labels, scores, accepted = (np.concatenate(parts) for parts in zip(*map(run, batches), strict=True))
    expected = np.array([one.prediction.score for one in seen])
    allowed = TOLERANCE * predictor.folder.scores[predictor.label].calibration.std() + 1e-4 * np.abs(expected)
    with evaluating(predictor.model, predictor.device):
        logits = predictor.model.look(torch.from_numpy(images)).class_logits.numpy()
    shortfall = logits.max(1) - logits[np.arange(len(logits)), labels]  # two classes may all but tie
    agrees = (np.abs(scores - expected) <= allowed) & (shortfall <= 1e-3 * np.abs(logits).max())
    difference = float(np.abs(scores - expected).max())
    require(
        agrees.all() and np.array_equal(accepted, scores <= predictor.operating_point["value"]),
        f"The exported model does not answer as `ltood predict` does (a score differs by {difference:.3g}), so nothing "
        "was written. Try the other format, or another --detector.",
    )
    return difference
