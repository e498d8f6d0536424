"""Post-hoc OOD scores. A new one is a `Detector` under `@register_detector`, in a file in `scores/`."""

import importlib
import pkgutil

from ltood.detectors import scores
from ltood.detectors.base import Detector, ImageDetector
from ltood.detectors.checks import check_detector
from ltood.detectors.linalg import ClassStatistics
from ltood.detectors.registry import (
    DEFAULT,
    DetectorsConfig,
    create_detector,
    list_detectors,
    open_sweep,
    parse_detectors,
    register_detector,
)
from ltood.detectors.storage import load_detector, save_detector
from ltood.detectors.training import NotApplicable, Training, need
from ltood.results import PAPER_SIX

__all__ = [
    "DEFAULT",
    "PAPER_SIX",
    "ClassStatistics",
    "Detector",
    "DetectorsConfig",
    "ImageDetector",
    "NotApplicable",
    "Training",
    "check_detector",
    "create_detector",
    "list_detectors",
    "load_detector",
    "need",
    "open_sweep",
    "parse_detectors",
    "register_detector",
    "save_detector",
]

for _module in pkgutil.iter_modules(scores.__path__):
    importlib.import_module(f"{scores.__name__}.{_module.name}")
