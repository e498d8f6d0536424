"""What has to be said beside a table of several runs: each sentence once, with the runs that it concerns."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from ltood.reporting.grouping.comparison import SeedGroup
from ltood.reporting.grouping.runs import Evaluation, Run
from ltood.reporting.tables import sentences
from ltood.results import Results


def attributed(groups: Sequence[SeedGroup], say: Callable[[Results], Iterable[str]]) -> list[str]:
    """A sentence that does not concern every run is preceded by the names of the groups, or folders, that it does."""
    concerned: dict[str, set[Evaluation]] = defaultdict(set)
    everyone = [evaluation for group in groups for evaluation in group.evaluations]
    for evaluation in everyone:
        for sentence in say(evaluation.results):
            concerned[sentence].add(evaluation)
    found = []
    for sentence, evaluations in concerned.items():
        names = []
        for group in groups:
            own = [evaluation.name for evaluation in group.evaluations if evaluation in evaluations]
            names += [group.name] if len(own) == len(group.evaluations) else own
        found.append(sentence if len(evaluations) == len(everyone) else f"{', '.join(names)}: {sentence}")
    return found


def verdicts(groups: Sequence[SeedGroup]) -> list[str]:
    return attributed(groups, lambda results: [results["verdict"]] if results["verdict"] else [])


def cautions(groups: Sequence[SeedGroup]) -> list[str]:
    merges = [_merge(run) for group in groups for run in group.runs if len(run.evaluations) > 1]
    return attributed(groups, sentences.cautions) + merges


def _merge(run: Run) -> str:
    """Says what the other evaluations of a run knew differently, since tables show only one method and cost."""
    found = [f"{sentences.listed(one.name for one in run.evaluations)} hold the same weights, and count as one run."]
    for evaluation in run.evaluations:
        method = evaluation.results["method"]
        seconds = evaluation.results["cost"]["train_seconds"]
        if method != run.results["method"]:
            found.append(f"{evaluation.name} calls the method {method}.")
        if seconds and seconds != run.cost["train_seconds"]:
            found.append(f"{evaluation.name} gives another cost, {seconds:,.1f} s, which is not used.")
    return " ".join(found)
