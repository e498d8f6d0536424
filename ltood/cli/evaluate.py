"""ltood evaluate"""

from ltood.api.evaluate import evaluate
from ltood.cli.signatures import show_help_if_asked
from ltood.errors import require


def main(args: list[str]) -> None:
    show_help_if_asked(evaluate, args)
    for flag in (arg.partition("=")[0] for arg in args):
        require(flag not in ("--model.mirror", "--model.init_args.mirror"), f"{flag} is for training; use --mirror")

    from ltood.api.config.parser import RunConfig
    from ltood.api.job.cluster import keep_freed_memory
    from ltood.api.job.evaluating import EvaluationJob

    keep_freed_memory()
    EvaluationJob(RunConfig(args, evaluate)).run()
