"""Out-of-distribution detection on long-tailed images.

The names below are the public interface. They load on first use, so `ltood --help` needs no torch.
"""

import importlib
from typing import Any

_HOMES = {
    "load_classifier": "checkpoints.load",
    "Classifier": "models.classifier",
    "Preprocessing": "data.preprocessing",
    "create_detector": "detectors",
    "list_detectors": "detectors",
    "NotApplicable": "detectors",
    "Detector": "detectors",
    "ImageDetector": "detectors",
    "Training": "detectors",
    "register_detector": "detectors",
    "check_detector": "detectors",
    "save_detector": "detectors",
    "load_detector": "detectors",
    "register_backbone": "models.backbones",
    "Method": "methods",
    "SyncBatchNorm": "callbacks",
    "ood_metrics": "metrics.metrics",
    "Predictor": "serving.predictor",
    "LongTailData": "data.module",
    "OODEvaluation": "callbacks",
    "TrainingCost": "callbacks",
    "InputError": "errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ltood' has no attribute '{name}'")
    return getattr(importlib.import_module(f"ltood.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *_HOMES])
