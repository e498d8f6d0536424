"""Training methods. A new one is a subclass of `Method`, here or in a plug-in; a config names its class."""

from ltood.methods.adaptod import AdaptOD
from ltood.methods.base import Method
from ltood.methods.cocl import COCL
from ltood.methods.eat import EAT
from ltood.methods.frozen import Frozen
from ltood.methods.godin import GODIN
from ltood.methods.logitnorm import LogitNorm
from ltood.methods.oe import OE
from ltood.methods.pascl import PASCL
from ltood.methods.patt import PATT
from ltood.methods.pc_erm import PCERM
from ltood.methods.rotmix import RotMix

__all__ = ["COCL", "EAT", "GODIN", "OE", "PASCL", "PATT", "PCERM", "AdaptOD", "Frozen", "LogitNorm", "Method", "RotMix"]
