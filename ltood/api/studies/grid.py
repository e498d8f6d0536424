"""A study's runs: every method with every combination of the varied options that it has, for every seed."""

import hashlib
import itertools
import json
import math
import os
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import yaml

from ltood import plugins
from ltood.api.config.files import find_config, resolve_configs, shipped
from ltood.api.studies.checks import variants_of
from ltood.errors import require, unknown
from ltood.reporting.grouping.naming import short_keys
from ltood.settings import flatten

MOST_RUNS = 10_000
_YAML = (".yaml", ".yml")
_SET_BY_COMPARE = {"seed_everything": "--seeds", "output": "--output", "config": "--config or --methods"}


@dataclass(frozen=True)
class Job:
    """One call of `ltood train`."""

    folder: Path
    args: tuple[str, ...]

    @property
    def command_line(self) -> str:
        return shlex.join(["ltood", "train", *self.args])

    def option(self, key: str) -> object:
        """Return the last value that a config file or a flag gives `key`, or None. This needs no torch."""
        found = None
        for flag, text in _flags(self.args):
            if flag == key:
                found = text
            elif flag == "config":
                found = flatten(yaml.safe_load(Path(text).read_text(encoding="utf-8-sig"))).get(key, found)
            elif key.startswith(f"{flag}."):  # a whole section, as a mapping or as a file
                with suppress(yaml.YAMLError):
                    section = yaml.safe_load(Path(text).read_text() if os.path.isfile(text) else text)
                    found = flatten({flag: section}).get(key, found)
        return found


def _flags(args: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield each `--key value` or `--key=value`."""
    for arg, following in itertools.pairwise([*args, ""]):
        if arg.startswith("--"):
            key, equals, value = arg.removeprefix("--").partition("=")
            yield key, value if equals else following


@dataclass(frozen=True)
class Study:
    """The options of `ltood compare`. `train_args` go to every run."""

    configs: list[str]
    methods: list[str]
    seeds: list[int]
    vary: list[str]
    plugins: list[str]
    train_args: list[str]

    def jobs(self, output: Path) -> list[Job]:
        """Return the runs. Seeds are the outer loop, so that a study that is cut short has every row once."""
        varied = self._varied()
        methods = self._methods()
        seeds = list(dict.fromkeys(self.seeds))
        count = len(seeds) * len(methods) * math.prod(map(len, varied.values()))
        require(count <= MOST_RUNS, f"A study has at most {MOST_RUNS:,} runs")
        # The group comes first, so that the user's own replaces it.
        shared = [] if "WANDB_RUN_GROUP" in os.environ else [f"--wandb.group={output.absolute().name}"]
        shared += resolve_configs([part for name in self.configs for part in ("--config", name)])
        shared += [f"--plugin={file}" for file in self.plugins]
        commands = [[*shared, *overlay, *self.train_args] for _, overlay in methods]
        variants = variants_of(commands, list(varied), any(name.endswith(_YAML) for name in self.methods))
        words = short_keys(list(varied))
        planned: dict[tuple[str, ...], Job] = {}  # a method that lacks an option is the same for all its values
        for seed, values in itertools.product(seeds, itertools.product(*varied.values())):
            for (method, _), command, variant in zip(methods, commands, variants, strict=True):
                chosen = {key: value for key, value in zip(varied, values, strict=True) if key in variant.varied}
                settings = [_path_safe(words[key] + value) for key, value in chosen.items()]
                folder = output / "-".join([method, *settings, f"seed{seed}"])
                own = [f"--wandb.varied={json.dumps(variant.differing)}"] if variant.differing else []
                own += [f"--{key}={value}" for key, value in chosen.items()]
                args = (*command, *own, f"--seed_everything={seed}", f"--output={folder}")
                planned[args] = Job(folder, args)
        jobs = list(planned.values())
        [(folder, uses)] = Counter(job.folder for job in jobs).most_common(1)
        require(uses == 1, f"Two runs would share {folder}; rename one of the methods' files")
        return jobs

    def _varied(self) -> dict[str, list[str]]:
        fixed = dict(_flags(self.train_args))
        require("seed_everything" not in fixed, "compare sets each run's seed; use --seeds")
        varied: dict[str, list[str]] = {}
        for text in self.vary:
            key, _, listed = (part.strip() for part in text.partition("="))
            values = split_values(listed)
            require(re.fullmatch(r"\w[^\s=]*", key) and all(values), f"--vary must be KEY=A,B and not '{text}'")
            require(key not in _SET_BY_COMPARE, f"--vary cannot change {key}; use {_SET_BY_COMPARE.get(key)}")
            require(key not in varied and key not in fixed, f"{key} is given twice; list all its values in one --vary")
            varied[key] = list(dict.fromkeys(values))
        return varied

    def _methods(self) -> list[tuple[str, list[str]]]:
        """Return each method's part of a folder's name, and the arguments that choose it."""
        for file in self.plugins:
            require(Path(file).expanduser().is_file(), f"The plug-in {file} does not exist")
        if not self.methods:
            return [(Path(self.configs[-1]).stem, [])]
        everything = [name for name in shipped_methods() if "/" not in name]
        methods = dict.fromkeys(name for given in self.methods for name in (everything if given == "all" else [given]))
        return [(name.removesuffix(".yaml").replace("/", "_").strip("._"), self._overlay(name)) for name in methods]

    def _overlay(self, method: str) -> list[str]:
        if method.endswith(_YAML):
            return resolve_configs(["--config", method])
        if method in shipped_methods():
            return [part for name in shipped_methods()[method] for part in ("--config", str(find_config(name)))]
        classes = _method_classes(self.plugins)
        if method not in classes:
            raise unknown("method", method, dict.fromkeys([*shipped_methods(), *classes]))
        return [f"--model={classes[method]}"]


def shard_of(jobs: list[Job], text: str) -> list[Job]:
    """Return part I of N equal parts of the jobs, for the text `I/N`."""
    part, _, parts = text.partition("/")
    is_valid = part.isdecimal() and parts.isdecimal() and int(part) < int(parts)
    require(is_valid, f"--shard must be I/N with I from 0 to N - 1, such as 0/4, and not {text}")
    return jobs[int(part) :: int(parts)]


def shipped_methods() -> dict[str, list[str]]:
    """Return the configs that make up each method. `imagenet/patt` is `patt`, followed by its ImageNet recipe."""
    names = [name.removeprefix("methods/") for name in shipped() if name.startswith("methods/")]
    methods = {name: [f"methods/{name}"] for name in names if "/" not in name}
    for name in names:
        recipe, _, base = name.rpartition("/")
        for variant in (base, f"{base}_no_oe"):
            if recipe and variant in methods:
                methods[f"{recipe}/{variant}"] = [f"methods/{variant}", f"methods/{name}"]
    return methods


def _method_classes(plugin_files: Sequence[str]) -> dict[str, str]:
    """Return the import path of every method that a plug-in defines, by its `name` and by the name of its class."""
    from ltood.methods import Method

    plugins.load_installed()
    for file in plugin_files:
        plugins.import_file(file)
    found: dict[str, str] = {}
    classes: list[type[Method]] = [Method]
    for cls in classes:
        classes += cls.__subclasses__()
        if not cls.__module__.startswith("ltood."):
            path = f"{cls.__module__}.{cls.__qualname__}"
            found |= dict.fromkeys([vars(cls).get("name", cls.__name__.lower()), cls.__name__], path)
    return found


def split_values(text: str) -> list[str]:
    """Split at the commas that are outside brackets, since a value may be a list or a mapping.

    >>> split_values("[16, 32], [32, 64],null")
    ['[16, 32]', '[32, 64]', 'null']
    """
    values = [""]
    depth = 0
    for character in text:
        depth += {"[": 1, "{": 1, "]": -1, "}": -1}.get(character, 0)
        if character == "," and depth == 0:
            values.append("")
        else:
            values[-1] += character
    return [value.strip() for value in values]


def _path_safe(text: str) -> str:
    """Return text that can be in a folder's name. If changed it gains a digest, so no two values share a folder."""
    safe = re.sub(r"[^\w.+-]+", "_", text).strip("_")[:40]
    return text if safe == text else f"{safe}_{hashlib.sha256(text.encode()).hexdigest()[:6]}"
