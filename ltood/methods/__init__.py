"""Training methods, and all that a new one is built from. A config names a method by its class."""

from ltood.data.loading.augment import Augment, random_boxes
from ltood.data.loading.loaders import Batch, Needs
from ltood.methods.base import ExposedMethod, Method
from ltood.methods.losses import adjusted_cross_entropy, draw_from, full_precision, masked_mean, uniformity
from ltood.methods.stages import Stage
from ltood.models.heads import LinearHead, register_head

# isort: split
# The methods come last, as some import the names above from here.
from ltood.methods.adapt import Adapt
from ltood.methods.baselines.adaptod import AdaptOD
from ltood.methods.baselines.bcl import BCL
from ltood.methods.baselines.cocl import COCL
from ltood.methods.baselines.eat import EAT
from ltood.methods.baselines.glmc import GLMC
from ltood.methods.baselines.godin import GODIN
from ltood.methods.baselines.ldam_drw import LDAMDRW
from ltood.methods.baselines.logitnorm import LogitNorm
from ltood.methods.baselines.mislas import MiSLAS
from ltood.methods.baselines.oe import OE
from ltood.methods.baselines.pascl import PASCL
from ltood.methods.baselines.patt import PATT
from ltood.methods.frozen import Frozen
from ltood.methods.pc_erm import PCERM
from ltood.methods.rotmix import RotMix

__all__ = [
    "BCL",
    "COCL",
    "EAT",
    "GLMC",
    "GODIN",
    "LDAMDRW",
    "OE",
    "PASCL",
    "PATT",
    "PCERM",
    "Adapt",
    "AdaptOD",
    "Augment",
    "Batch",
    "ExposedMethod",
    "Frozen",
    "LinearHead",
    "LogitNorm",
    "Method",
    "MiSLAS",
    "Needs",
    "RotMix",
    "Stage",
    "adjusted_cross_entropy",
    "draw_from",
    "full_precision",
    "masked_mean",
    "random_boxes",
    "register_head",
    "uniformity",
]
