"""The public names. Editors read this file, and `__init__.py` loads each name from it on first use."""

from .api.compare import compare as compare
from .api.dashboard import dashboard as dashboard
from .api.doctor import doctor as doctor
from .api.evaluate import evaluate as evaluate
from .api.export import export as export
from .api.extend import extend as extend
from .api.finished import Run as Run
from .api.predict import predict as predict
from .api.report import report as report
from .api.train import train as train
from .callbacks import OODEvaluation as OODEvaluation
from .callbacks import SyncBatchNorm as SyncBatchNorm
from .callbacks import TrainingCost as TrainingCost
from .checkpoints.load import load_classifier as load_classifier
from .data.module import LongTailData as LongTailData
from .data.preprocessing import Preprocessing as Preprocessing
from .detectors import Detector as Detector
from .detectors import ImageDetector as ImageDetector
from .detectors import NotApplicable as NotApplicable
from .detectors import Training as Training
from .detectors import check_detector as check_detector
from .detectors import create_detector as create_detector
from .detectors import list_detectors as list_detectors
from .detectors import load_detector as load_detector
from .detectors import register_detector as register_detector
from .detectors import save_detector as save_detector
from .errors import InputError as InputError
from .errors import RunError as RunError
from .methods import ExposedMethod as ExposedMethod
from .methods import Method as Method
from .methods import Needs as Needs
from .methods import Stage as Stage
from .metrics.metrics import ood_metrics as ood_metrics
from .models.backbones import register_backbone as register_backbone
from .models.classifier import Classifier as Classifier
from .models.heads import LinearHead as LinearHead
from .models.heads import register_head as register_head
from .serving.predictor import Predictor as Predictor

__version__: str
