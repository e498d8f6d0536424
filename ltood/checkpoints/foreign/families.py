"""Recognising ResNets, wide ResNets and DenseNets from their keys and shapes, at any depth and width."""

import re
from dataclasses import dataclass, field
from itertools import count, takewhile

from ltood.checkpoints.state import State
from ltood.errors import InputError
from ltood.models.backbones import Arguments
from ltood.models.networks import NETWORKS

# Keys that a network of these families has at its top, and nowhere further down.
MARKERS = (
    "layer1.0.conv1.weight",
    "conv2_x.0.residual_function.0.weight",
    "block1.layer.0.conv1.weight",
    "dense1.0.conv1.weight",
)
SMALL = NETWORKS.keys() - {"narrow"}  # the backbones of ltood's own that are recognised
_STANDARD_WIDTHS = [64, 128, 256, 512]
_STANDARD_RESNETS: dict[tuple[tuple[int, ...], bool], str] = {  # by their blocks, and whether those are bottlenecks
    ((2, 2, 2, 2), False): "resnet18",
    ((3, 4, 6, 3), False): "resnet34",
    ((3, 4, 6, 3), True): "resnet50",
    ((3, 4, 23, 3), True): "resnet101",
    ((3, 8, 36, 3), True): "resnet152",
}
_RESNET_RENAMES = {
    r"\.shortcut\.": ".downsample.",
    **{rf"^conv{stage + 1}_x\.": f"layer{stage}." for stage in (1, 2, 3, 4)},
    **{rf"\.residual_function\.{3 * i}\.": f".conv{i + 1}." for i in range(3)},
    **{rf"\.residual_function\.{3 * i + 1}\.": f".bn{i + 1}." for i in range(3)},
}
_SEQUENTIAL_STEM_RENAMES = {r"^conv1\.0\.": "conv1.", r"^conv1\.1\.": "bn1."}
_DENSENET_RENAMES = {
    r"^dense(\d)\.": r"block\1.layer.",
    r"^(trans\d)\.(bn|conv)\.": r"\1.\g<2>1.",
    r"^bn\.": "bn1.",
}


@dataclass(frozen=True)
class Recognised:
    """A backbone's name, stem and arguments, and the state dict under that backbone's key names."""

    name: str
    state: State
    stem: str = "default"
    options: Arguments = field(default_factory=dict)

    @property
    def is_small(self) -> bool:
        """Whether it is built for 32-pixel images."""
        return self.state["conv1.weight"].shape[-1] == 3

    @property
    def is_standard_resnet(self) -> bool:
        return self.name in _STANDARD_RESNETS.values() and not self.options


def recognise(state: State) -> Recognised:
    """Return the backbone of a state dict that has one of `MARKERS`. Loading it then shows whether all keys agree."""
    try:
        if "trans1.bn1.weight" in state or "trans1.bn.weight" in state:
            return _densenet(state)
        if "block1.layer.0.conv1.weight" in state:
            return _wide_resnet(state)
        return _resnet(state)
    except KeyError as error:
        raise InputError(f"weights are missing ({error.args[0]})") from error
    except (IndexError, ValueError) as error:
        raise InputError("its keys are a ResNet's or a DenseNet's, but its shapes are not") from error


def _renamed(state: State, renames: dict[str, str]) -> State:
    for pattern, replacement in renames.items():
        state = {re.sub(pattern, replacement, key): value for key, value in state.items()}
    return state


def with_resnet_names(state: State) -> State:
    """Return a ResNet's state dict under torchvision's key names."""
    if "conv2_x.0.residual_function.0.weight" in state:
        state = _renamed(state, _SEQUENTIAL_STEM_RENAMES)
    return _renamed(state, _RESNET_RENAMES)


def _blocks(state: State, stage_name: str) -> list[int]:
    """Count the blocks of each stage. `stage_name` is such as `layer{}`."""

    def blocks_in(stage: int) -> int:
        pattern = re.escape(stage_name.format(stage)) + r"\.(\d+)\."
        return max((int(match[1]) + 1 for key in state if (match := re.match(pattern, key))), default=0)

    return list(takewhile(bool, map(blocks_in, count(1))))


def _resnet(state: State) -> Recognised:
    state = with_resnet_names(state)
    blocks = _blocks(state, "layer{}")
    stem_width, _, _, stem_side = state["conv1.weight"].shape
    bottleneck = "layer1.0.conv3.weight" in state
    projection = "layer2.0.downsample.0.weight" in state
    last, expansion = ("conv3", 4) if bottleneck else ("conv2", 1)
    widths = [len(state[f"layer{stage + 1}.0.{last}.weight"]) // expansion for stage in range(len(blocks))]
    options: Arguments = {}
    if stem_side != 3 or (stem_width == 64 and widths == _STANDARD_WIDTHS and projection):  # timm's ResNet
        name = _STANDARD_RESNETS.get((tuple(blocks), bottleneck))
        if name is None:
            name = "resnet50" if bottleneck else "resnet18"
            options["layers"] = blocks
        inner, per_group = state["layer1.0.conv2.weight"].shape[:2]
        if bottleneck and (inner, per_group) != (64, 64):  # a ResNeXt, or a wide one
            options |= {"cardinality": inner // per_group, "base_width": per_group}
        return Recognised(name, state, "cifar" if stem_side == 3 else "default", options)
    if widths != [16 * 2**stage for stage in range(len(blocks))]:
        options["widths"] = widths
    if stem_width != widths[0]:
        options["stem_width"] = stem_width
    if projection:
        options["projection"] = True
    name = f"resnet{6 * blocks[0] + 2}"
    if bottleneck or name not in NETWORKS or blocks != [blocks[0]] * 3:
        name = "cifar_resnet"
        options |= {"blocks": blocks, "bottleneck": bottleneck}
    return Recognised(name, state, options=options)


def _wide_resnet(state: State) -> Recognised:
    # TRADES and its descendants build a second first group, and never call it.
    state = {key: value for key, value in state.items() if not key.startswith("sub_block1.")}
    depth = 6 * _blocks(state, "block{}.layer")[0] + 4
    widen = len(state["block1.layer.0.conv1.weight"]) // len(state["conv1.weight"])
    return Recognised("wrn", state, options={"depth": depth, "widen": widen})


def _densenet(state: State) -> Recognised:
    new_first = "trans1.conv.weight" in state  # the names of kuangliu/pytorch-cifar, which joins in this order
    state = _renamed(state, _DENSENET_RENAMES)
    blocks = _blocks(state, "block{}.layer")
    bottleneck = "block1.layer.0.conv2.weight" in state
    transitions = [state[f"trans{number}.conv1.weight"].shape for number in range(1, len(blocks))]
    halves = all(kept == width // 2 for kept, width, _, _ in transitions)
    options = {
        "blocks": blocks,
        "growth": len(state[f"block1.layer.0.{'conv2' if bottleneck else 'conv1'}.weight"]),
        # Transitions round down, so the largest share that any keeps gives all their widths.
        "compression": 0.5 if halves else max(kept / width for kept, width, _, _ in transitions) + 1e-9,
        "bottleneck": bottleneck,
        "stem_width": len(state["conv1.weight"]),
        "new_first": new_first,
    }
    return Recognised("densenet_bc", state, options=options)
