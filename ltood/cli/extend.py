"""ltood extend"""

from typing import Any

import yaml

from ltood.api.extend import extend
from ltood.cli.signatures import parser_of
from ltood.errors import InputError


def main(args: list[str]) -> None:
    parser = parser_of(extend)
    for flag in {arg.partition("=")[0] for arg in args if arg.startswith("--data.")}:
        parser.add_argument(flag)
    options: dict[str, Any] = {}
    for key, value in vars(parser.parse_intermixed_args(args)).items():
        *sections, name = key.split(".", 2)
        place = options
        for section in sections:
            place = place.setdefault(section, {})
        value = _parsed(value, key)
        place[name] = place.get(name, {}) | value if isinstance(value, dict) else value
    extend(**options)


def _parsed(value: object, option: str) -> object:
    """Return a list or mapping that is written as YAML. Anything else is taken as it is."""
    try:
        return yaml.safe_load(value) if isinstance(value, str) and value.lstrip().startswith(("[", "{")) else value
    except yaml.YAMLError as error:
        raise InputError(f"--{option} is not YAML: {' '.join(str(error).split())}") from error
