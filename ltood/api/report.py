"""`ltood.report`: compare finished runs in one HTML file, and export its tables and figures."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Literal, get_args

from ltood import files
from ltood.api.hints import SEVERAL, StrPath, as_paths
from ltood.errors import require

Paper = Literal["cifar10_lt", "cifar100_lt", "imagenet100_lt"]
Format = Literal["pdf", "svg", "png"]
Metric = Literal["auroc", "aupr", "aupr_in", "fpr95", "fpr95_id", "oscr"]


def report(
    runs: StrPath | Sequence[StrPath],
    *,
    output: StrPath = "report.html",
    paper: Paper | None = None,
    export: StrPath | None = None,
    figures: Format = "pdf",
    score: str | None = None,
    baseline: str | None = None,
    columns: Annotated[Sequence[str], SEVERAL] = (),
    metrics: Annotated[Sequence[Metric], SEVERAL] = ("auroc", "aupr", "fpr95"),
    order: Annotated[Sequence[str], SEVERAL] = (),
    names: Annotated[Mapping[str, str] | Sequence[str], SEVERAL] = (),
    digits: int = 2,
    deviations: bool = False,
    wandb: bool = False,
    project: str | None = None,
    entity: str | None = None,
    verbose: bool = False,
) -> Path:
    """Compare finished runs in one HTML report.

    It reads only the runs' folders, so it needs neither the images nor the models. Given two runs on your own
    images, it also shows what changed from the first to the second, class by class.

    Args:
        runs: Run folders, or folders of them.
        output: The HTML file to write.
        paper: Add this table of the HPM paper, in rows and points that are marked as the paper's.
        export: Also write Markdown, CSV, LaTeX and the figures into this folder.
        figures: The exported figures' format.
        score: Each row's detector, which is `own` (that of the method's authors, or else the default one), `default`
            or a detector's name. Without it, the methods' table shows `own`, and the cost charts show the best of the
            HPM paper's six scores.
        baseline: The row or method to compare the others with, with intervals over seeds and images.
        columns: The columns of the methods' table, in order. Each is an OOD set, a group of them, or one of score,
            sets, groups, mean, full_spectrum, accuracy, shifted, ece, aurc, cost and shots.
        metrics: The metrics that it gives for each set.
        order: The rows or methods that come first, in this order.
        names: What to call methods, rows, detectors and sets, each as OLD=NEW, or from Python as a mapping.
        digits: The decimals of its figures.
        deviations: Give the deviation over seeds of all its figures, and not only of the mean and the accuracy.
        wandb: Also send the tables and the cost charts to W&B, as one run.
        project: The W&B project; by default WANDB_PROJECT, or `ltood`.
        entity: The W&B team or user.
        verbose: Print every table with its explanation.

    Returns:
        The report's path.
    """
    from ltood.reporting.grouping.comparison import compare, presented
    from ltood.reporting.grouping.presentation import Presentation, paper_rows, require_known
    from ltood.reporting.grouping.runs import find_folders
    from ltood.reporting.outputs.export import exported_files, require_own
    from ltood.reporting.outputs.html import write_report
    from ltood.reporting.outputs.terminal import print_changes, print_comparisons
    from ltood.reporting.tables.changes import between
    from ltood.reporting.tables.plain import is_for_use
    from ltood.run.folder import RunFolder

    path = Path(output).expanduser()
    require(path.suffix.lower() in (".html", ".htm"), "--output must be an .html file; --export DIR writes the tables")
    require(0 <= digits <= 6, f"--digits is from 0 to 6, and not {digits}")
    require(wandb or not (project or entity), "--project and --entity say where --wandb sends the report; add --wandb")
    files.require_replaceable(path, "an earlier report", _holds_report)
    folders = find_folders([Path(run) for run in as_paths(runs)])
    owner = RunFolder(path.resolve().parent)
    if owner.is_finished and path.resolve() == owner.report_file:
        is_alone = {folder.path.resolve() for folder in folders} == {owner.path}
        require(is_alone, f"{path} is the report of the run in {owner}, so it stays. Choose another --output.")
    require_known("metric", _listed(metrics), get_args(Metric))
    require_known("table of the paper", [paper], get_args(Paper))
    require_known("format", [figures], get_args(Format))
    lists = (_listed(columns), _listed(metrics), _listed(order))
    rows = paper_rows(paper) if paper else ()
    shown = Presentation(score, *lists, _mapping(names), digits, deviations, baseline, rows)
    comparisons = presented(compare(folders), shown)
    exported = exported_files(comparisons, figures) if export else {}
    targets = {Path(export or "").expanduser() / name: content for name, content in exported.items()}
    require_own(targets)
    is_pair = len({folder.results["model_id"] for folder in folders}) == len(folders) == 2
    changes = between(*folders) if is_pair and all(is_for_use(folder.results) for folder in folders) else None
    write_report(comparisons, path, changes)
    for target, content in targets.items():
        files.write(target, content)
    if changes:
        print_changes(changes)
    if verbose or not (changes and changes.table):
        print_comparisons(comparisons, verbose)
    print(f"Report: {path}" + (f"\nTables and figures: {export}" if export else ""))
    if wandb:
        from ltood.reporting.outputs.tracking import Tracking, log_report

        study = path.absolute().parent.name
        tracking = Tracking(project=project, entity=entity, name=f"{study}/{path.stem}", group=study, tags=["report"])
        require(tracking.chosen_mode() != "disabled", "The report is written, but WANDB_MODE turns W&B off")
        log_report(comparisons, tracking, path.with_name(f"{path.stem}_wandb"))
    return path


def _holds_report(path: Path) -> bool:
    with open(path, "rb") as file:
        return b"<title>ltood: " in file.read(2000)


def _listed(given: str | Sequence[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(dict.fromkeys(given))


def _mapping(names: Mapping[str, str] | Sequence[str]) -> dict[str, str]:
    pairs = names.items() if isinstance(names, Mapping) else [text.partition("=")[::2] for text in _listed(names)]
    for old, new in pairs:
        require(new.strip(), f"--names takes OLD=NEW, and '{old}' has no new name")
    return {old.strip(): new.strip() for old, new in pairs}
