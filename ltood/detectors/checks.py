"""The checks that every detector should pass, for the tests of whoever writes one."""

import tempfile
from pathlib import Path

import torch
from torch import Tensor

from ltood.detectors.base import Detector, ImageDetector
from ltood.detectors.isolation import owning_inputs
from ltood.detectors.registry import create_detector, register_detector
from ltood.detectors.storage import load_detector, save_detector
from ltood.detectors.training import Training
from ltood.errors import InputError, require

COUNTS = (200, 120, 70, 40, 25, 15, 8, 5)  # training images in each class
WIDTH = 64
QUERIES = 40  # known images, and as many unknown ones

Outputs = dict[str, Tensor]


def check_detector(detector: str | type[Detector], /, **params: object) -> None:
    """Fit a detector to synthetic long-tailed data, and raise `AssertionError` at the first promise that it breaks.

    It must leave its inputs unchanged, score unknown images higher than known ones, give an image the same score in
    any batch, and give the same scores after saving and loading. The data has the outputs `features`, `logits`,
    `midlevel` and `outlier_score`; any other output that the detector reads is a copy of `features`.

    Args:
        detector: A name, or a class, which is then registered.
        params: The detector's parameters.

    Example:
        >>> check_detector("knn", k=2)
    """
    name = detector if isinstance(detector, str) else register_detector(detector).name
    made = create_detector(name, **params)
    require(not isinstance(made, ImageDetector), f"{name} runs a network, and these checks have only its outputs")

    def expect(holds: object, fault: str) -> None:
        if not holds:
            raise AssertionError(f"Detector {name} {fault}")

    training, queries = _synthetic(made.reads)
    inputs = [training.labels, *training.head, *map(training.output, queries), *queries.values()]
    copies = [tensor.clone() for tensor in inputs]
    with owning_inputs(made):
        made.fit_on(training)
        expect(all(map(torch.equal, inputs, copies)), "changes the training data in place")
        scores = made.score(**queries)
        expect(all(map(torch.equal, inputs, copies)), "changes its inputs in place")

    def agrees(found: Tensor) -> bool:
        return torch.allclose(found, scores, rtol=1e-4, atol=1e-4 * float(scores.std()))

    expect(agrees(made.score(**queries)), "gives other scores on a second call: its forward is random or keeps state")
    alone = [made.score(**{key: values[i : i + 1] for key, values in queries.items()}) for i in range(len(scores))]
    expect(agrees(torch.cat(alone)), "scores an image differently alone than in a batch")

    gaps = scores[QUERIES:, None] - scores[:QUERIES]
    auroc = 50 + 50 * float(gaps.sign().mean())
    expect(auroc > 55, f"has AUROC {auroc:.0f} on easy data. Its scores must be larger for more OOD")

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "detector.safetensors"
        try:
            save_detector(made, path)
            loaded = load_detector(path)
        except InputError as error:
            raise AssertionError(str(error)) from error
        expect(loaded.params == made.params, f"loads with {loaded.params}, but was saved with {made.params}")
        expect(agrees(loaded.score(**queries)), "gives other scores after saving and loading")


def _synthetic(reads: tuple[str, ...]) -> tuple[Training, Outputs]:
    """Make training data, and known then unknown queries. A class has six large features, and an outlier any."""
    generator = torch.Generator().manual_seed(0)
    classes = len(COUNTS)
    patterns = torch.eye(classes, WIDTH // 6).repeat_interleave(6, 1)
    patterns = torch.nn.functional.pad(patterns, (0, WIDTH - patterns.shape[1]))
    weight = 0.4 * (patterns - patterns.mean(0))

    def outputs(signal: Tensor) -> Outputs:
        features = (signal + 0.3 * torch.randn(signal.shape, generator=generator)).relu()
        logits = features @ weight.T
        return dict.fromkeys(reads, features) | {
            "features": features,
            "logits": logits,
            "midlevel": features[:, ::2] + 1,
            "outlier_score": -logits.amax(1),
        }

    labels = torch.repeat_interleave(torch.tensor(COUNTS))
    known = 3 * patterns[torch.arange(QUERIES) % 4]  # of the large classes, as some detectors reject the small ones
    unknown = 1.5 * (torch.rand(QUERIES, WIDTH, generator=generator) < 0.25)
    return Training(outputs(3 * patterns[labels]), labels, weight), outputs(torch.cat([known, unknown]))
