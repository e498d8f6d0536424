"""Recognising ResNets, wide ResNets and DenseNets at any depth and width.

A CIFAR ResNet is recognised under any names, by the order and shapes of its tensors.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count, groupby, pairwise, takewhile

from timm.utils import natural_key

from ltood.checkpoints.state import State, prefix_of, roots
from ltood.errors import InputError
from ltood.models.backbones import Arguments
from ltood.models.networks import NETWORKS

# Keys that a network of these families has at its top, and nowhere further down.
_RESNET = "layer1.0.conv1.weight"
MARKERS = (_RESNET, "block1.layer.0.conv1.weight", "dense1.0.conv1.weight")
SMALL = NETWORKS.keys() - {"narrow"}  # the backbones of ltood's own that are recognised
_STANDARD_WIDTHS = [64, 128, 256, 512]
_STANDARD_RESNETS: dict[tuple[tuple[int, ...], bool], str] = {  # by their blocks, and whether those are bottlenecks
    ((2, 2, 2, 2), False): "resnet18",
    ((3, 4, 6, 3), False): "resnet34",
    ((3, 4, 6, 3), True): "resnet50",
    ((3, 4, 23, 3), True): "resnet101",
    ((3, 8, 36, 3), True): "resnet152",
}
# By the sides of a block's filters, the number of each convolution. 0 is the shortcut's.
_BLOCKS: dict[tuple[int, ...], tuple[int, ...]] = {
    (3, 3): (1, 2),
    (3, 3, 1): (1, 2, 0),
    (1, 3, 3): (0, 1, 2),
    (1, 3, 1): (1, 2, 3),
    (1, 3, 1, 1): (1, 2, 3, 0),
    (1, 1, 3, 1): (0, 1, 2, 3),
}
_DENSENET_RENAMES = {
    r"^dense(\d)\.": r"block\1.layer.",
    r"^(trans\d)\.(bn|conv)\.": r"\1.\g<2>1.",
    r"^bn\.": "bn1.",
}
# M2m and the projects that share its ResNet append the zeros of their shortcuts.
M2M_MARKER = "stage_1.0.conv_a.weight"


@dataclass(frozen=True)
class Recognised:
    """A backbone's name, stem and arguments, and the state dict under that backbone's key names."""

    name: str
    state: State
    stem: str = "default"
    options: Arguments = field(default_factory=dict)
    needs_shortcut: bool = False  # its shortcuts have no weights, and its names do not say whose code it is

    @property
    def is_small(self) -> bool:
        """Whether it is built for 32-pixel images."""
        return self.state["conv1.weight"].shape[-1] == 3

    @property
    def is_standard_resnet(self) -> bool:
        return self.name in _STANDARD_RESNETS.values() and not self.options


def find(tensors: State) -> list[str]:
    """Return the prefix of each network of these families in a file."""
    if found := roots(tensors, MARKERS):
        return found
    filters = [key for key, value in tensors.items() if value.ndim == 4]
    stems = [_shared_path(pair) for pair in pairwise(filters) if tensors[pair[0]].shape[1:] == (3, 3, 3)]
    return [
        root
        for root in dict.fromkeys(stems)
        if _names_by_order(
            {key.removeprefix(root): value for key, value in tensors.items() if prefix_of(key, stems) == root}
        )
    ]


def recognise(state: State) -> Recognised:
    """Return the backbone of a state dict that `find` found. Loading it then shows whether all keys agree."""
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


def with_resnet_names(state: State) -> State:
    """Return a ResNet's state dict under torchvision's key names."""
    if _RESNET in state:
        return {key.replace(".shortcut.", ".downsample."): value for key, value in state.items()}
    names = _names_by_order(state)
    paths = {key: key.rpartition(".") for key in state}
    return {names.get(layer, layer) + dot + leaf: state[key] for key, (layer, dot, leaf) in paths.items()}


def _shared_path(keys: Sequence[str]) -> str:
    """Return the whole parts, with their dots, that all keys begin with."""
    columns = zip(*(key.split(".")[:-1] for key in keys), strict=False)
    return "".join(f"{parts[0]}." for parts in takewhile(lambda parts: len(set(parts)) == 1, columns))


def _names_by_order(state: State) -> dict[str, str]:
    """Return torchvision's name for each layer of a CIFAR ResNet, or nothing if the tensors are not clearly one.

    Such a network is a 3 x 3 stem and then numbered blocks. Each block has two 3 x 3 convolutions, or one between two
    1 x 1 ones, and perhaps a 1 x 1 shortcut. Its n-th BatchNorm has the width of its n-th convolution, which rules out
    pre-activation networks.
    """
    convs = {key.removesuffix(".weight"): value.shape for key, value in state.items() if value.ndim == 4}
    norms = {key.removesuffix(".running_var"): len(state[key]) for key in state if key.endswith(".running_var")}
    stem, *rest = convs or [""]
    blocks: dict[str, list[str]] = {}
    while rest:
        numbered = re.match(r".*\d\.", _shared_path(rest[:2]))
        if not numbered:
            return {}
        blocks[numbered[0]] = [conv for conv in rest if conv.startswith(numbered[0])]
        rest = [conv for conv in rest if not conv.startswith(numbered[0])]
    outside = [norm for norm in norms if not norm.startswith(tuple(blocks))]
    if (
        len(blocks) < 2
        or [*blocks] != sorted(blocks, key=natural_key)
        or not outside
        or norms[outside[0]] != convs[stem][0]
    ):
        return {}
    names = {stem: "conv1", outside[0]: "bn1"}
    # A stage is the blocks of one width in one container.
    stages = groupby(blocks, lambda block: (_shared_path([block[:-1]]), max(convs[conv][0] for conv in blocks[block])))
    for number, (_, stage) in enumerate(stages, start=1):
        for index, block in enumerate(stage):
            own = [norm for norm in norms if norm.startswith(block)]
            roles = _BLOCKS.get(tuple(convs[conv][-1] for conv in blocks[block]))
            if not roles or [norms[norm] for norm in own] != [convs[conv][0] for conv in blocks[block]]:
                return {}
            for conv, norm, role in zip(blocks[block], own, roles, strict=True):
                names[conv] = f"layer{number}.{index}.{f'conv{role}' if role else 'downsample.0'}"
                names[norm] = f"layer{number}.{index}.{f'bn{role}' if role else 'downsample.1'}"
    return names


def _blocks(state: State, stage_name: str) -> list[int]:
    """Count the blocks of each stage. `stage_name` is such as `layer{}`."""

    def blocks_in(stage: int) -> int:
        pattern = re.escape(stage_name.format(stage)) + r"\.(\d+)\."
        return max((int(match[1]) + 1 for key in state if (match := re.match(pattern, key))), default=0)

    return list(takewhile(bool, map(blocks_in, count(1))))


def _resnet(given: State) -> Recognised:
    state = with_resnet_names(given)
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
    elif M2M_MARKER in given:
        options["shortcut"] = "appended"
    name = f"resnet{6 * blocks[0] + 2}"
    if bottleneck or name not in NETWORKS or blocks != [blocks[0]] * 3:
        name = "cifar_resnet"
        options |= {"blocks": blocks, "bottleneck": bottleneck}
    return Recognised(
        name, state, options=options, needs_shortcut=not (projection or given.keys() & {_RESNET, M2M_MARKER})
    )


def _wide_resnet(state: State) -> Recognised:
    # TRADES and its descendants build a second first group, and never call it.
    state = {key: value for key, value in state.items() if not key.startswith("sub_block1.")}
    depth = 6 * _blocks(state, "block{}.layer")[0] + 4
    widen = len(state["block1.layer.0.conv1.weight"]) // len(state["conv1.weight"])
    return Recognised("wrn", state, options={"depth": depth, "widen": widen})


def _densenet(state: State) -> Recognised:
    new_first = "trans1.conv.weight" in state  # the names of kuangliu/pytorch-cifar, which joins in this order
    for pattern, replacement in _DENSENET_RENAMES.items():
        state = {re.sub(pattern, replacement, key): value for key, value in state.items()}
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
