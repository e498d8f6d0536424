"""ltood train"""

from ltood.api.train import train
from ltood.cli.signatures import show_help_if_asked


def main(args: list[str]) -> None:
    show_help_if_asked(train, args)

    from ltood.api.config.parser import RunConfig
    from ltood.api.job.cluster import keep_freed_memory
    from ltood.api.job.training import TrainingJob

    keep_freed_memory()
    TrainingJob(RunConfig(args, train)).run()
