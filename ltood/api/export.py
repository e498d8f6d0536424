"""Exporting a finished run as one file that needs no ltood."""

from collections.abc import Sequence
from pathlib import Path

from ltood import files
from ltood.api.hints import StrPath, as_paths
from ltood.errors import require


def export(
    run: StrPath,
    *,
    output: StrPath,
    detector: str | None = None,
    keep: float | None = None,
    plugin: Sequence[StrPath] = (),
    network: str | None = None,
) -> Path:
    """Write a run's model, detector and threshold as one ONNX or torch.export file.

    The file takes `images`, uint8 (N, 3, S, S) for any N, and gives `label`, `score` and `accepted`. It is written
    only if it answers as `predict` does.

    Args:
        run: A finished run's folder.
        output: The file to write: `model.onnx`, or `model.pt2` for torch.export. It replaces only an earlier export.
        detector: One that the run evaluated; by default the run's default.
        keep: The percentage of ID images to accept; by default the run's, which is 95 unless it was set.
        plugin: A Python file with detectors or backbones that the run used.
        network: The `FILE.py:NAME` that the run was evaluated with, if it was.

    Returns:
        The path of the file.
    """
    output = Path(output).expanduser()
    require(output.suffix.lower() in (".onnx", ".pt2"), "--output must end in .onnx or .pt2")

    from ltood import plugins
    from ltood.reporting.outputs.terminal import print_threshold
    from ltood.serving.export import is_exported, write_model
    from ltood.serving.predictor import Predictor

    files.require_replaceable(output, "an earlier export of ltood's", is_exported)
    plugins.load(as_paths(plugin))
    predictor = Predictor(run, detector, keep, "cpu", network)
    print_threshold(predictor.folder, predictor.label, predictor.operating_point)
    gap = write_model(predictor, output)
    size = predictor.model.preprocessing.size
    print(f"\n{output} takes uint8 images (N, 3, {size}, {size}), and gives label, score and accepted.")
    print(f"It was checked against `ltood predict` at three batch sizes; the scores differ by at most {gap:.2g}.")
    return output
