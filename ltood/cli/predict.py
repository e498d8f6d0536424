"""ltood predict"""

from ltood.api.predict import predict
from ltood.cli.signatures import parser_of


def main(args: list[str]) -> int:
    options = parser_of(predict).parse_intermixed_args(args)
    tally = predict(**vars(options))
    print(f"\n{options.output}: {tally.accepted} accepted, {tally.rejected} rejected, {tally.unreadable} unreadable.")
    if "page" in options:
        print(f"Rejected images: {options.page}")
    return 1 if tally.unreadable else 0
