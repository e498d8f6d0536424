"""ltood dashboard"""

from ltood.api.dashboard import dashboard
from ltood.cli.signatures import parser_of


def main(args: list[str]) -> None:
    options = vars(parser_of(dashboard).parse_args(args))
    answer = dashboard(**options)
    print(answer if options.get("dry_run") else f"Workspace: {answer}")
