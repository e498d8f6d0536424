"""Lightning callbacks. `TrainingCost` and `OODEvaluation` work in any Lightning project."""

from ltood.callbacks.cost import TrainingCost
from ltood.callbacks.evaluation import OODEvaluation

__all__ = ["OODEvaluation", "TrainingCost"]
