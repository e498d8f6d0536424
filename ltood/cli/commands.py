"""The commands. Each parses its arguments, calls a function of `ltood.api`, prints, and may return an exit status."""

import difflib
import inspect
import sys
from typing import Any

import ltood
from ltood.cli.signatures import parser_of, show_help_if_asked
from ltood.errors import InputError, require


def train(args: list[str]) -> None:
    show_help_if_asked(ltood.train, args)

    from ltood.api.job.training import TrainingJob

    TrainingJob.run_command(ltood.train, args)


def evaluate(args: list[str]) -> None:
    show_help_if_asked(ltood.evaluate, args)
    for flag in _flags(args):
        require(flag not in ("--model.mirror", "--model.init_args.mirror"), f"{flag} is for training; use --mirror")

    from ltood.api.job.evaluating import EvaluationJob

    EvaluationJob.run_command(ltood.evaluate, args)


def doctor(args: list[str]) -> int:
    show_help_if_asked(ltood.doctor, args)

    from ltood.api.job.diagnosing import diagnose

    print(found := diagnose(args))
    return 1 if found.problems else 0


def extend(args: list[str]) -> None:
    parser = parser_of(ltood.extend)
    for flag in {flag for flag in _flags(args) if flag.startswith("--data.")}:
        parser.add_argument(flag)
    options: dict[str, Any] = {}
    for key, text in vars(parser.parse_intermixed_args(args)).items():
        *sections, name = key.split(".", 2)
        place = options
        for section in sections:
            place = place.setdefault(section, {})
        value = _parsed(text, key)
        place[name] = place.get(name, {}) | value if isinstance(value, dict) else value
    ltood.extend(**options)


def compare(args: list[str]) -> None:
    options, train_args = parser_of(ltood.compare).parse_known_args(args)
    own = [f"--{name}" for name in inspect.signature(ltood.compare).parameters if name not in ("configs", "options")]
    for flag in _flags(train_args):
        if meant := difflib.get_close_matches(flag, own, n=1, cutoff=0.85):  # it would otherwise fail every run
            raise InputError(f"Unknown option {flag}. Did you mean {meant[0]}?")
    try:
        ltood.compare(**vars(options), arguments=train_args)
    except KeyboardInterrupt:
        print("\nInterrupted. Repeat the command to finish what is left.", file=sys.stderr)
        raise


def predict(args: list[str]) -> int:
    options = parser_of(ltood.predict).parse_intermixed_args(args)
    tally = ltood.predict(**vars(options))
    print(f"\n{options.output}: {tally.accepted} accepted, {tally.rejected} rejected, {tally.unreadable} unreadable.")
    print(tally.drift["sentence"])
    if "page" in options:
        print(f"Rejected images: {options.page}")
    return 1 if tally.unreadable else 0


def export(args: list[str]) -> None:
    ltood.export(**vars(parser_of(ltood.export).parse_args(args)))


def report(args: list[str]) -> None:
    ltood.report(**vars(parser_of(ltood.report).parse_intermixed_args(args)))


def dashboard(args: list[str]) -> None:
    options = vars(parser_of(ltood.dashboard).parse_args(args))
    answer = ltood.dashboard(**options)
    print(answer if options.get("dry_run") else f"Workspace: {answer}")


def _flags(args: list[str]) -> list[str]:
    return [arg.partition("=")[0] for arg in args if arg.startswith("--")]


def _parsed(value: object, option: str) -> object:
    """Return a list or mapping that is written as YAML. Anything else is taken as it is."""
    import yaml

    try:
        return yaml.safe_load(value) if isinstance(value, str) and value.lstrip().startswith(("[", "{")) else value
    except yaml.YAMLError as error:
        raise InputError(f"--{option} is not YAML: {' '.join(str(error).split())}") from error
