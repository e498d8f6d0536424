"""From a workflow's Python arguments to command-line ones, and the objects that no config file can hold."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, is_dataclass
from typing import Any

from lightning.pytorch import Callback

from ltood.api.hints import Section, StrPath
from ltood.data.module import LongTailData
from ltood.errors import require
from ltood.methods.engine.learner import Learner
from ltood.methods.engine.trainer_settings import callback_entry, class_path_of
from ltood.settings import Settings

_MAY_BE_OBJECTS = ("data", "trainer", "checkpoint", "network", "network_args")


@dataclass
class InMemory:
    """The options whose values are Python objects, such as a torch Dataset or a callback, by their dotted names."""

    values: dict[str, Any] = field(default_factory=dict)

    def section(self, name: str) -> Settings:
        """Return the objects under `trainer` or `data`, by their names there."""
        return {key.partition(".")[2]: value for key, value in self.values.items() if key.startswith(f"{name}.")}

    def data(self, parsed: LongTailData) -> LongTailData:
        """Return the config's data, with the sources that are objects."""
        sources = self.section("data")
        return LongTailData(**parsed.arguments() | sources) if sources else parsed

    def described_in(self, config: Settings) -> Settings:
        """Return a config with a description in the place of each object."""
        for key, value in self.values.items():
            section, _, name = key.rpartition(".")
            (config[section] if section else config)[name] = _described(value)
        return config


def _described(value: object) -> object:
    if isinstance(value, Learner):
        return {"class_path": class_path_of(value), "init_args": json.loads(_as_text(dict(value.hparams)))}
    if isinstance(value, Callback):
        return callback_entry(value)
    if isinstance(value, Mapping):
        return {key: _described(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [_described(member) for member in value]
    return json.loads(_as_text(value)) if _is_plain(value) else f"<{type(value).__name__} in memory>"


def _as_json(value: Any) -> object:
    """Return what stands for a path, a config dataclass, a method's class or a NumPy number in a config."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, type) and issubclass(value, Learner):
        require("<locals>" not in value.__qualname__, f"Define {value.__name__} at the top level, or pass an instance")
        return class_path_of(value)
    if is_dataclass(value) and not isinstance(value, type) and not hasattr(value, "__len__"):
        return asdict(value)
    if type(value).__module__ == "numpy" and value.ndim == 0:
        return value.item()
    raise TypeError(f"a {type(value).__name__} cannot be in a config")


def _as_text(value: object) -> str:
    return json.dumps(value, default=_as_json, ensure_ascii=False)


def _is_plain(value: object) -> bool:
    try:
        _as_text(value)
    except TypeError:
        return False
    return True


def as_arguments(configs: Sequence[StrPath | Section], options: Section) -> tuple[list[str], InMemory]:
    """Return the command-line arguments for configs and then options, and the objects among those. None is unset."""
    args: list[str] = []
    in_memory = InMemory()
    for config in [*configs, {name: value for name, value in options.items() if value is not None}]:
        if not isinstance(config, Mapping):
            args += ["--config", os.fspath(config)]
            continue
        for name, value in config.items():
            args += _flags(name, value.arguments() if isinstance(value, LongTailData) else value, in_memory)
    return args, in_memory


def _flags(name: str, value: object, in_memory: InMemory) -> list[str]:
    if name == "verbose":
        return ["--verbose"] if value else []
    if name in ("data", "trainer") and isinstance(value, Mapping):
        return [flag for key, member in value.items() for flag in _flags(f"{name}.{key}", member, in_memory)]
    if _is_plain(value):
        plain = json.loads(_as_text(value))
        return [f"--{name}={plain if isinstance(plain, str) else _as_text(plain)}"]
    require(
        name.partition(".")[0] in _MAY_BE_OBJECTS or (name == "model" and isinstance(value, Learner)),
        f"{name} must be made of numbers, text, lists and mappings, and not be a {type(value).__name__}",
    )
    in_memory.values[name] = value
    return []
