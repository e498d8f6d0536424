"""`ltood.doctor`: run the checks of `train`, and train nothing."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ltood.api.hints import Section, StrPath, as_configs


@dataclass(repr=False)
class Diagnosis:
    """What `doctor` found. `train` starts if, and only if, there are no `problems`."""

    findings: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        count = "1 problem" if len(self.problems) == 1 else f"{len(self.problems)} problems"
        return "\n".join([*self.findings, *(f"PROBLEM  {problem}" for problem in self.problems), f"{count} found."])


def doctor(
    *configs: StrPath | Section, config: StrPath | Sequence[StrPath] | None = None, **options: object
) -> Diagnosis:
    """Check devices, data and W&B without training.

    It takes every option of `train`, and runs the same checks. It also decodes every image, shows the classes' sizes,
    and names the images that two sets share.

    Args:
        *configs: Config files, shipped configs by name, or mappings.
        config: A YAML file, or a shipped one by name (demo, frozen, cifar100_lt).
        **options: Those of `train`.

    Returns:
        What was found, which prints as the command's output.
    """
    from ltood.api.config.objects import as_arguments
    from ltood.api.job.contained import contained
    from ltood.api.job.diagnosing import diagnose

    with contained():
        return diagnose(*as_arguments(as_configs(configs, config), options))
