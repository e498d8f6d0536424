"""ltood export"""

from ltood.api.export import export
from ltood.cli.signatures import parser_of


def main(args: list[str]) -> None:
    export(**vars(parser_of(export).parse_args(args)))
