"""Finding config files, the shipped ones by name."""

import argparse
from pathlib import Path

import yaml

from ltood.errors import InputError, require, unknown

MAX_BYTES = 1 << 20


def shipped() -> dict[str, Path]:
    """Return ltood's own config files by name."""
    package = Path(__file__).parents[2]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {file.relative_to(folder).with_suffix("").as_posix(): file for file in sorted(folder.rglob("*.yaml"))}


def find_config(name: str) -> Path:
    if Path(name).is_file():
        return Path(name)
    known, key = shipped(), name.removeprefix("configs/").removesuffix(".yaml")
    if key not in known:
        raise InputError(f"{name} is not a file. {unknown('shipped config', key, known, show_all=False)}")
    return known[key]


def _check_syntax(file: Path) -> None:
    """Refuse a file that is no YAML mapping, or that repeats a key, which would replace the first in silence."""
    try:
        require(file.stat().st_size <= MAX_BYTES, f"{file} is over {MAX_BYTES >> 20} MB, too large for a config")
        nodes = [top := yaml.compose(file.read_text(encoding="utf-8-sig"), yaml.SafeLoader)]
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{file} is not YAML{line}: {error.problem}") from error
    except (yaml.YAMLError, UnicodeDecodeError, OSError) as error:
        raise InputError(f"{file} is not YAML in UTF-8: {' '.join(str(error).split())}") from error
    require(isinstance(top, yaml.MappingNode), f"{file} must hold `key: value` lines")
    for count, node in enumerate(nodes):
        require(count < 100_000, f"{file} refers to itself, or expands to too much")
        if isinstance(node, yaml.MappingNode):
            seen = set()
            for key, value in node.value:
                require(
                    str(key.value) not in seen, f"{file}, line {key.start_mark.line + 1}: '{key.value}' is given twice"
                )
                seen.add(str(key.value))
                nodes.append(value)
        elif isinstance(node, yaml.SequenceNode):
            nodes += node.value


def resolve_configs(args: list[str]) -> list[str]:
    """Return the arguments, with each --config as the path of a well-formed file."""
    args = [part for arg in args for part in (arg.split("=", 1) if arg.startswith("--config=") else [arg])]
    for i, flag in enumerate(args[:-1]):
        if flag in ("--config", "-c"):
            _check_syntax(file := find_config(args[i + 1]))
            args[i + 1] = str(file)
    return args


def without_shipped(args: list[str]) -> list[str]:
    """Return resolved arguments less the configs that come with ltood."""
    own = {file.resolve() for file in shipped().values()}
    dropped = [
        i for i, flag in enumerate(args[:-1]) if flag in ("--config", "-c") and Path(args[i + 1]).resolve() in own
    ]
    return [arg for i, arg in enumerate(args) if i not in dropped and i - 1 not in dropped]


def plugins_named(args: list[str]) -> list[Path]:
    """Return the plug-in files that these arguments and their configs name. Both are the user's own choice."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--plugin", action="append", default=[])
    parser.add_argument("--config", "-c", action="append", default=[])
    try:
        named = parser.parse_known_args(args)[0]
    except argparse.ArgumentError as error:
        raise InputError(str(error)) from error
    values = [yaml.safe_load(Path(file).read_text(encoding="utf-8-sig")).get("plugin") for file in named.config]
    values += [yaml.safe_load(value) if value.startswith("[") else value for value in named.plugin]
    files = [file for value in values if value for file in (value if isinstance(value, list) else [value])]
    return list(dict.fromkeys(Path(str(file)).expanduser().resolve() for file in files))
