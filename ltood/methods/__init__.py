"""Training methods. A new one is a subclass of `Method`, here or in a plug-in; a config names its class."""

from ltood.methods.base import Method
from ltood.methods.baselines.adaptod import AdaptOD
from ltood.methods.baselines.cocl import COCL
from ltood.methods.baselines.eat import EAT
from ltood.methods.baselines.godin import GODIN
from ltood.methods.baselines.logitnorm import LogitNorm
from ltood.methods.baselines.oe import OE
from ltood.methods.baselines.pascl import PASCL
from ltood.methods.baselines.patt import PATT
from ltood.methods.exposed import ExposedMethod
from ltood.methods.frozen import Frozen
from ltood.methods.pc_erm import PCERM
from ltood.methods.rotmix import RotMix

__all__ = [
    "COCL",
    "EAT",
    "GODIN",
    "OE",
    "PASCL",
    "PATT",
    "PCERM",
    "AdaptOD",
    "ExposedMethod",
    "Frozen",
    "LogitNorm",
    "Method",
    "RotMix",
]
