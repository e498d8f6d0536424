"""Lightning callbacks. `TrainingCost` and `OODEvaluation` work in any Lightning project."""

from ltood.callbacks.batchnorm import SyncBatchNorm
from ltood.callbacks.cost import TrainingCost
from ltood.callbacks.evaluation import OODEvaluation

__all__ = ["OODEvaluation", "SyncBatchNorm", "TrainingCost"]
