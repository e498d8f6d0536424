"""ltood report"""

from ltood.api.report import report
from ltood.cli.signatures import parser_of


def main(args: list[str]) -> None:
    report(**vars(parser_of(report).parse_intermixed_args(args)))
