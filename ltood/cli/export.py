"""ltood export"""

from pathlib import Path

from ltood.cli.arguments import add_model_arguments, add_threshold_arguments, command_parser
from ltood.errors import require


def main(args: list[str]) -> None:
    epilog = "The file takes `images`, uint8 (N, 3, S, S) for any N, and gives `label`, `score` and `accepted`."
    parser = command_parser("export", epilog)
    add_threshold_arguments(parser)
    parser.add_argument("--output", type=Path, required=True, help="model.onnx, or model.pt2 for torch.export")
    add_model_arguments(parser, device=False)
    options = parser.parse_args(args)
    require(options.output.suffix.lower() in (".onnx", ".pt2"), "--output must end in .onnx or .pt2")

    from ltood import plugins
    from ltood.reporting.outputs.terminal import print_threshold
    from ltood.serving.export import export
    from ltood.serving.predictor import Predictor

    plugins.load(options.plugin)
    predictor = Predictor(options.run, options.detector, options.keep, "cpu", options.network)
    print_threshold(predictor.folder, predictor.label, predictor.operating_point)
    difference = export(predictor, options.output)
    size = predictor.model.preprocessing.size
    print(f"\n{options.output} takes uint8 images (N, 3, {size}, {size}), and gives label, score and accepted.")
    print(
        f"It was checked against `ltood predict` at three batch sizes; the scores differ by at most {difference:.2g}."
    )
