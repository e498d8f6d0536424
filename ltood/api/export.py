"""Exporting a finished run as one file that needs no ltood."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from ltood import files
from ltood.api.hints import StrPath, as_paths
from ltood.errors import require


def export(
    run: StrPath,
    *,
    output: StrPath,
    detector: str | None = None,
    keep: float | None = None,
    max_error: float | None = None,
    outputs: Literal["usual", "all"] = "usual",
    plugin: Sequence[StrPath] = (),
    network: str | None = None,
) -> Path:
    """Write a run's model, detector and threshold as one ONNX or torch.export file.

    The file takes `images`, uint8 (N, 3, H, W) of any size, and gives `label`, `score` and `accepted`. It is written
    only if it answers as `predict` does.

    Args:
        run: A finished run's folder.
        output: The file to write: `model.onnx`, or `model.pt2` for torch.export. It replaces only an earlier export.
        detector: One that the run evaluated; by default the run's default.
        keep: The percentage of ID images to accept; by default the run's, which is 95 unless it was set.
        max_error: Accept fewer, so that at most this percentage of the accepted known images is wrongly classified.
        outputs: `all` adds `confidence` and `p_value`.
        plugin: A Python file with detectors or backbones that the run used.
        network: The `FILE.py:NAME` that the run was evaluated with, if it was.

    Returns:
        The path of the file.
    """
    output = Path(output).expanduser()
    require(output.suffix.lower() in (".onnx", ".pt2"), "--output must end in .onnx or .pt2")
    require(outputs in ("usual", "all"), f"--outputs is usual or all, and not {outputs}")

    from ltood import plugins
    from ltood.reporting.outputs.terminal import print_threshold
    from ltood.reporting.tables.sentences import listed
    from ltood.serving.export import OUTPUTS, is_exported, takes_any_size, write_model
    from ltood.serving.predictor import Predictor

    files.require_replaceable(output, "an earlier export of ltood's", is_exported)
    plugins.load(as_paths(plugin))
    predictor = Predictor(run, detector, keep, "cpu", network, max_error)
    print_threshold(predictor.folder, predictor.label, predictor.operating_point)
    names = OUTPUTS if outputs == "all" else OUTPUTS[:3]
    gap = write_model(predictor, output, names)
    size = predictor.model.preprocessing.size
    shape = "(N, 3, H, W) of any size" if takes_any_size(predictor) else f"(N, 3, {size}, {size})"
    print(f"\n{output} takes uint8 images {shape}, and gives {listed(names)}.")
    print(f"It was checked against `ltood predict` on image files; the scores differ by at most {gap:.2g}.")
    if predictor.model.int8 and output.suffix.lower() == ".pt2":
        print(
            "Note: A .pt2 computes this int8 model in float32, so borderline images can get other answers than from "
            "`predict`. An .onnx file gives the same ones, and so does a run with `--model.arithmetic float32`."
        )
    return output
