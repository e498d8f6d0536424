"""Out-of-distribution detection on long-tailed images.

The names below are the public interface. They load on first use, so `ltood --help` needs no torch.
"""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.3.0"

_HOMES = {
    "api.compare": ("compare",),
    "api.doctor": ("doctor",),
    "api.evaluate": ("evaluate",),
    "api.export": ("export",),
    "api.extend": ("extend",),
    "api.finished": ("Run",),
    "api.predict": ("predict",),
    "api.report": ("report",),
    "api.train": ("train",),
    "callbacks": ("OODEvaluation", "SyncBatchNorm", "TrainingCost"),
    "checkpoints.load": ("load_classifier",),
    "data.module": ("LongTailData",),
    "data.preprocessing": ("Preprocessing",),
    "detectors": (
        "Detector",
        "ImageDetector",
        "NotApplicable",
        "Training",
        "check_detector",
        "create_detector",
        "list_detectors",
        "load_detector",
        "register_detector",
        "save_detector",
    ),
    "errors": ("InputError", "RunError"),
    "methods": ("Method",),
    "metrics.metrics": ("ood_metrics",),
    "models.backbones": ("register_backbone",),
    "models.classifier": ("Classifier",),
    "models.heads": ("LinearHead", "register_head"),
    "serving.predictor": ("Predictor",),
}

if TYPE_CHECKING:  # editors and type checkers see the names here
    from ltood.api.compare import compare
    from ltood.api.doctor import doctor
    from ltood.api.evaluate import evaluate
    from ltood.api.export import export
    from ltood.api.extend import extend
    from ltood.api.finished import Run
    from ltood.api.predict import predict
    from ltood.api.report import report
    from ltood.api.train import train
    from ltood.callbacks import OODEvaluation, SyncBatchNorm, TrainingCost
    from ltood.checkpoints.load import load_classifier
    from ltood.data.module import LongTailData
    from ltood.data.preprocessing import Preprocessing
    from ltood.detectors import (
        Detector,
        ImageDetector,
        NotApplicable,
        Training,
        check_detector,
        create_detector,
        list_detectors,
        load_detector,
        register_detector,
        save_detector,
    )
    from ltood.errors import InputError, RunError
    from ltood.methods import Method
    from ltood.metrics.metrics import ood_metrics
    from ltood.models.backbones import register_backbone
    from ltood.models.classifier import Classifier
    from ltood.models.heads import LinearHead, register_head
    from ltood.serving.predictor import Predictor
else:

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"ltood.{home}"), name)
        raise AttributeError(f"module 'ltood' has no attribute '{name}'")


__all__ = [
    "Classifier",
    "Detector",
    "ImageDetector",
    "InputError",
    "LinearHead",
    "LongTailData",
    "Method",
    "NotApplicable",
    "OODEvaluation",
    "Predictor",
    "Preprocessing",
    "Run",
    "RunError",
    "SyncBatchNorm",
    "Training",
    "TrainingCost",
    "check_detector",
    "compare",
    "create_detector",
    "doctor",
    "evaluate",
    "export",
    "extend",
    "list_detectors",
    "load_classifier",
    "load_detector",
    "ood_metrics",
    "predict",
    "register_backbone",
    "register_detector",
    "register_head",
    "report",
    "save_detector",
    "train",
]


def __dir__() -> list[str]:
    return sorted([*globals(), *__all__])
