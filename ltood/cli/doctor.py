"""ltood doctor"""

from ltood.api.doctor import doctor
from ltood.cli.signatures import show_help_if_asked


def main(args: list[str]) -> int:
    show_help_if_asked(doctor, args)

    from ltood.api.config.parser import RunConfig
    from ltood.api.job.contained import new_folder
    from ltood.api.job.diagnosing import diagnose

    found = diagnose(RunConfig([f"--output={new_folder()}", *args], doctor))
    print(found)
    return 1 if found.problems else 0
