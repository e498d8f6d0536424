"""The tables that go into a paper: their figures, the user's choices, and that they compile and fit."""

import csv
import os
import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import average_precision_score, roc_auc_score

from ltood.api.report import report
from ltood.errors import InputError
from ltood.reporting.figures.cost import cost_charts
from ltood.reporting.figures.models import geometry_charts, model_charts
from ltood.reporting.grouping.comparison import compare, presented
from ltood.reporting.grouping.presentation import Presentation, paper_rows
from ltood.reporting.tables import flat, methods, ranking
from tests.reporting.folders import SIX_SETS, made, stored
from tests.support import ltood_in_process

DETECTORS = ("fusion", "hpm", "encore", "encore_centred", "energy", "msp", "mahalanobis", "rp_md", "hc_md")
TUNING = {"on": {}, "chosen": {"ridge": 1}, "auroc": 80, "tried": []}
DOCUMENT = r"""\documentclass[12pt]{article}
\usepackage{booktabs}
\setlength{\textwidth}{5.5in}\setlength{\textheight}{9in}\setlength{\topmargin}{-.5in}
\begin{document}
%s
\end{document}
"""


@pytest.fixture
def no_charts(monkeypatch):
    """Drawing takes far longer than the tables do."""
    monkeypatch.setattr("ltood.reporting.outputs.html.write_report", lambda *args: None)
    for name in ("cost_charts", "geometry_charts", "model_charts"):
        monkeypatch.setattr(f"ltood.reporting.outputs.export.{name}", lambda *args: [])


def shown(folders, **choices):
    [comparison] = presented(compare(folders), Presentation(**choices))
    return comparison


def by_title(table):
    return {(one.heading, one.title.value): one.cells for one in table.columns}


def mean(auroc):
    return {"mean": {"auroc": auroc, "fpr95": 100 - auroc}}


def full_study(folder):
    """Eleven methods with two seeds, nine detectors and six sets, and every awkward thing that a table can hold."""
    detectors = {name: {"aurc": 12.5} for name in DETECTORS} | {"my_plug_in_detector": {"tuning": TUNING}}
    names = ["patt", "adaptod", "cocl", "eat", "pascl", "ldam_drw", "mislas", "glmc", "bcl", "pc_erm", "pc_erm"]
    for place, method in enumerate(names):
        for seed in (0, 1):
            made(
                folder / f"{place:02}-{seed}",
                method=method,
                seed=seed,
                sets=SIX_SETS,
                detectors=detectors,
                settings={"model.tau": place / 10} | ({"data.aux": "x"} if place < 3 else {}),
                own_detector={0: "energy", 8: "my_plug_in_detector"}.get(place),
                accuracy={"all": 50 + place + seed / 3, "many": 80 - place + seed / 2, "medium": 50, "few": 20 + place},
                cost={"train_seconds": 10_000 + 900 * place + 70 * seed},
                geometry=stored().results["geometry"],
                calibration_error=3 + place / 2,
                shifted={"cifar100_c": 40 + place},
                warnings=["A warning with 100% of \\input{secret}\nand a second line."],
            )
    hostile = "[W]MW_" * 12 + "=<b> & $x_{$|\\input ~ é τ #1 % ^"
    cost = {"device_name": "NVIDIA H100 80GB HBM3, 16 threads", "devices": 8, "excludes": "x", "cached_images": 3}
    made(folder / "odd", method=hostile, sets=SIX_SETS, cost=cost, progress={"steps": 9, "planned_steps": 80})
    data = {"id": "other", "class_counts": [500] * 150, "classes": [hostile, *map(str, range(149))]}
    made(folder / "other", data=data, by_class=None, ood_images=0)


def compiled(folder, files):
    """Compile the files in a text block of 5.5 by 9 inches, and return the log."""
    if not shutil.which("pdflatex") and not os.environ.get("CI"):
        pytest.skip("no pdflatex on PATH")
    inputs = "\n".join(rf"\input{{{file.relative_to(folder)}}}\clearpage" for file in files)
    (folder / "paper.tex").write_text(DOCUMENT % inputs)
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", "paper.tex"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", timeout=200)
    assert done.returncode == 0, done.stdout[-2000:]
    return done.stdout


def test_every_default_table_compiles_and_fits_the_page(tmp_path, no_charts):
    full_study(tmp_path / "runs")
    report(tmp_path / "runs", export=tmp_path, paper="cifar100_lt", baseline="patt", output=tmp_path / "r.html")
    files = [file for file in sorted(tmp_path.glob("**/*.tex")) if file != tmp_path / "methods.tex"]
    files.remove(tmp_path / "differences.tex")  # these two only join those of the sub-folders
    assert {"methods", "table", "differences", "covariances", "sets", "classes"} <= {file.stem for file in files}
    assert not re.findall("Overfull.*|Float too large.*|multiply.defined.*", compiled(tmp_path, files))
    for file in files:
        for caption in re.findall(r"\\caption\{(.*)\}", file.read_text()):
            assert caption.endswith(".") and ". " not in caption and "warning" not in caption
    assert (tmp_path / "methods.tex").read_text().count(r"\toprule") > 2


def test_the_check_of_the_width_can_fail(tmp_path, no_charts, monkeypatch):
    monkeypatch.setattr("ltood.reporting.outputs.latex.ROOM", 900)
    report(made(tmp_path / "a", sets=SIX_SETS).path, export=tmp_path, output=tmp_path / "r.html")
    assert "Overfull" in compiled(tmp_path, [tmp_path / "methods.tex"])


def test_the_methods_figures_are_scikit_learns_averaged_over_seeds(tmp_path):
    seeds = [made(tmp_path / f"seed{seed}", seed=seed, sets=SIX_SETS) for seed in (0, 1)]
    cells = by_title(methods.methods_table(shown(seeds, deviations=True)))

    def expected(metric, names):
        by_seed = []
        for scores in (folder.scores["hpm"] for folder in seeds):
            is_ood = np.arange(len(scores.test) + 80) >= len(scores.test)
            by_seed.append(np.mean([100 * metric(is_ood, np.r_[scores.test, scores.ood[name]]) for name in names]))
        return f"{np.mean(by_seed):.2f} ± {np.std(by_seed, ddof=1):.2f}"

    assert cells["svhn", "AUROC"][0].value == expected(roc_auc_score, ["svhn"])
    assert cells["Near (mean)", "AUPR"][0].value == expected(average_precision_score, ["cifar10", "tiny_imagenet"])
    assert cells["Mean", "AUROC"][0].value == expected(roc_auc_score, SIX_SETS)
    assert {("Accuracy", "Medium"), ("Far (mean)", "FPR95"), ("Cost", "Seconds"), ("Cost", "LES")} <= cells.keys()
    brief = by_title(methods.methods_table(shown(seeds)))
    assert brief["Mean", "AUROC"] == cells["Mean", "AUROC"]
    assert brief["svhn", "AUROC"][0].value == expected(roc_auc_score, ["svhn"]).split()[0]


@pytest.mark.parametrize(
    ("score", "names", "aurocs"),
    [
        (None, ["msp†", "hpm"], [60, 75]),
        ("own", ["msp†", "hpm"], [60, 75]),
        ("default", ["hpm", "hpm"], [70, 75]),
        ("msp", ["msp†", "–"], [60, None]),
    ],
)
def test_score_chooses_the_detector_in_the_table_and_the_chart(score, names, aurocs, tmp_path):
    detectors = {"hpm": mean(70), "msp": mean(60) | {"tuning": TUNING}}
    folders = [
        made(tmp_path / "a", method="oe", own_detector="msp", detectors=detectors, auroc=70),
        made(tmp_path / "b", auroc=75),
    ]
    comparison = shown(folders, score=score)
    cells = by_title(methods.methods_table(comparison))
    assert [cell.value for cell in cells["", "Score"]] == names
    assert [cell.value for cell in cells["Mean", "AUROC"]] == [f"{one:.2f}" if one else "–" for one in aurocs]
    [axes] = cost_charts(comparison)[0].figure.axes
    drawn = [bars.lines[0].get_ydata()[0] for bars in axes.containers]
    assert drawn == ([70, 75] if score is None else [one for one in aurocs if one])


def test_a_failed_own_score_is_not_replaced_and_other_settings_are_not_averaged(tmp_path):
    assert not methods.method_lines(shown([made(tmp_path / "a", own_detector="native")]))[0].figure("auroc")
    seeds = [
        made(tmp_path / code, seed=int(code), detectors={"my": mean(70 + 9 * int(code)) | {"code": code}})
        for code in "01"
    ]
    for score in ("my", "own", "default"):
        assert methods.method_lines(shown(seeds, score=score))[0].figure("auroc") == (70, None, 1, 2)


def test_columns_metrics_order_names_and_marks(tmp_path, no_charts):
    for method, auroc in {"erm": 60, "oe": 80, "pc_erm": 70}.items():
        made(tmp_path / "runs" / method, method=method, detectors={"hpm": mean(auroc)})
    choices = ["--columns", "mean", "score", "--metrics", "fpr95", "auroc", "--order", "pc_erm", "oe", "--digits", 1]
    choices += ["--names", "pc_erm=PC-ERM", "hpm=HPM", "--paper", "cifar100_lt"]
    assert ltood_in_process("report", tmp_path / "runs", *choices, "--export", tmp_path) == 0
    lines = (tmp_path / "methods.tex").read_text().splitlines()
    start = lines.index(r"Method & FPR95 & AUROC & Score \\")
    assert lines[start + 2 : start + 7] == [
        r"PC-ERM & \underline{30.0} & \underline{70.0} & HPM \\",
        r"oe & \textbf{20.0} & \textbf{80.0} & HPM \\",
        r"erm & 40.0 & 60.0 & HPM \\",
        r"\midrule",
        r"PATT + OE$^\ddagger$ & 46.8 & 81.4 & -- \\",
    ]
    assert r"\label{tab:methods}" in lines and "78.35/56.92" in (tmp_path / "table.tex").read_text()


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ({"score": "hmp"}, "Did you mean 'hpm'"),
        ({"columns": "svhn"}, "Unknown column 'svhn'"),
        ({"metrics": ["auc"]}, "Did you mean 'auroc'"),
        ({"order": ["patt"]}, "Unknown row 'patt'"),
        ({"names": ["pc_erm"]}, "OLD=NEW"),
        ({"names": {"pcerm": "A"}}, "Did you mean 'pc_erm'"),
        ({"names": {"pc_erm (tau 0)": "A", "pc_erm (tau 1)": "A"}}, "several rows 'A'"),
        ({"baseline": "pc_erm"}, r"Choose among: pc_erm \(tau 0\); pc_erm \(tau 1\)"),
        ({"figures": "gif"}, "Unknown format"),
        ({"project": "p"}, "add --wandb"),
    ],
)
def test_a_choice_that_stands_for_nothing_is_refused_before_anything_is_written(choice, message, tmp_path):
    runs = [made(tmp_path / f"tau{tau}", settings={"model.tau": tau}).path for tau in (0, 1)]
    with pytest.raises(InputError, match=message):
        report(runs, output=tmp_path / "out/r.html", export=tmp_path / "out", **choice)
    assert not (tmp_path / "out").exists()


def test_calibration_risk_and_shifts_are_shown_and_the_csv_holds_every_figure(tmp_path, no_charts):
    full = {"mean": {"auroc": 61.25}, "sets": {"svhn": {"auroc": 62.25}}, "ood_groups": {"far": {"auroc": 63.25}}}
    detectors = {"hpm": {"aurc": 7.25, "full_spectrum": full}}
    folder = made(tmp_path / "a", sets=SIX_SETS, detectors=detectors, calibration_error=3.25, shifted={"blur": 41.25})
    report(folder.path, export=tmp_path, output=tmp_path / "r.html")
    assert all(
        figure in (tmp_path / "methods.tex").read_text() for figure in ["61.25", "63.25", "7.25", "3.25", "41.25"]
    )
    [comparison] = compare([folder])
    assert {"hpm/aurc", "calibration_error", "hpm/full_spectrum/mean/auroc"} <= flat.summary(
        comparison.groups[0].first
    ).keys()

    def numbers(value):
        return [one for inner in value.values() for one in numbers(inner)] if isinstance(value, dict) else [value]

    record = folder.results["detectors"]["hpm"]
    wanted = [record[key] for key in ("mean", "sets", "ood_groups", "shots", "aurc", "full_spectrum")]
    wanted += [folder.results[key] for key in ("accuracy", "calibration_error", "shifted")]
    lines = list(csv.DictReader((tmp_path / "table.csv").read_text().splitlines()))
    assert [line["ood_set"] for line in lines] == ["mean", *SIX_SETS]
    assert {str(one) for value in wanted for one in numbers(value)} <= {one for line in lines for one in line.values()}


def test_a_gain_is_called_real_only_beyond_the_luck_of_seeds_and_images(tmp_path):
    aurocs = {"base": [70, 71, 72], "good": [90, 91, 92], "bad": [50, 51, 52], "close": [72, 73, 74], "lone": [99]}
    folders = [
        made(tmp_path / f"{method}{seed}", method=method, seed=seed, auroc=auroc)
        for method, own in aurocs.items()
        for seed, auroc in enumerate(own)
    ]
    cells = by_title(methods.difference_table(shown(folders, baseline="base")))
    assert [cell.value for cell in cells["Mean AUROC", "Gain"]] == ["+20.00", "-20.00", "+2.00", "+28.00"]
    assert [cell.value for cell in cells["Mean AUROC", "Verdict"]] == ["better", "worse", "unclear", "one seed"]
    # All these runs have the same scores, so the images add little.
    low, high = map(float, cells["Mean AUROC", "Interval"][0].value.split(" to "))
    assert 1 <= (high - low) / 2 / (stats.t.ppf(1 - 0.025 / 4, 2) * np.sqrt(2 / 3)) < 1.1
    accuracy = folders[0].results["accuracy"]["all"]
    half = stats.norm.ppf(1 - 0.025 / 4) * np.sqrt(2 * accuracy * (100 - accuracy) / 354)
    assert cells["Accuracy", "Interval"][0].value == f"{-half:.2f} to {half:.2f}"


def test_two_methods_with_other_scores_differ_by_the_luck_of_the_images_too(tmp_path):
    folders = [
        made(tmp_path / f"{method}{seed}", method=method, seed=seed, auroc=80) for method in "ab" for seed in (0, 1)
    ]
    for folder in folders[2:]:
        scores = folder.scores["hpm"]
        folder.write_scores({"hpm": replace(scores, ood={"digits": scores.ood["digits"][::-1]})})
    [interval] = by_title(methods.difference_table(shown(folders, baseline="a")))["Mean AUROC", "Interval"]
    scores = stored().scores["hpm"]
    shares = 100 * (scores.ood["digits"][:, None] > scores.test).mean(1)
    error = np.std(shares - shares[::-1]) / np.sqrt(len(shares))
    assert float(interval.value.split(" to ")[1]) == pytest.approx(1.96 * error, rel=0.2)


def test_the_geometry_has_a_panel_for_each_model_and_a_table_without_the_ridge(tmp_path):
    spectrum = {"ridge": 3, "eigenvalues": [13, 1, 0], "effective_rank": 1.3, "log10_condition": 0.7, "rank": 2}
    spectrum |= {"log10_condition_without_ridge": None, "ellipses": [{"class": 0, "images": 3, "variances": [13, 1]}]}
    geometry = stored().results["geometry"] | {"spectra": {"mahalanobis": spectrum, "hpm": None}}
    comparison = shown([made(tmp_path / name, method=name, geometry=geometry) for name in ("a", "b", "c", "d")])
    charts = {chart.key: chart.figure for chart in geometry_charts(comparison.groups)}
    assert [[axes.get_title()[0] for axes in figure.axes] for figure in charts.values()] == [list("abcd")] * 3
    drawn = np.concatenate([points.get_offsets()[:, 1] for points in charts["radius"].axes[0].collections[::2]])
    assert sorted(drawn) == sorted(geometry["radius"]["classes"])
    bare, ridged = (axes.patches[0] for axes in model_charts(comparison.groups[0])[-1].figure.axes)
    assert (bare.height / bare.width, ridged.height / ridged.width) == pytest.approx((13**-0.5, 0.5))
    cells = by_title(ranking.spectrum_table(comparison))
    assert [cells[f"{side} the ridge", "Condition"][0].value for side in ("Without", "With")] == ["∞", "0.7"]


def test_the_papers_rows_take_no_mark(tmp_path):
    table = methods.methods_table(shown([made(tmp_path, auroc=10)], score="hpm", paper=paper_rows("cifar10_lt")))
    assert len(table.rows) == 12 and not any(cell.place for row in table.rows for cell in row)
    assert by_title(table)["Mean", "AUROC"][-1].value == "85.67" and "not ranked" in table.explanation


@pytest.mark.parametrize("name", ["methods.tex", "methods.md", "table.csv", "01-pc_erm/keep.tex"])
def test_an_export_replaces_its_own_tables_and_none_of_the_users(name, tmp_path, no_charts):
    run = made(tmp_path / "run").path
    (tmp_path / "old").mkdir()
    (tmp_path / "old/table.tex").write_text("\\begin{table}\n\\centering\n\\caption{From 0.2.0}")
    for _ in range(2):
        report(run, export=tmp_path / "old", output=tmp_path / "r.html")
    (own := tmp_path / "paper" / name).parent.mkdir(parents=True)
    own.write_text("file,label")
    with pytest.raises(InputError, match=f"{name} exists"):
        report(run, export=tmp_path / "paper", output=tmp_path / "r.html")
    assert own.read_text() == "file,label" and list(tmp_path.glob("paper/**/*.*")) == [own]


def test_a_runs_report_is_replaced_only_by_one_of_that_run(tmp_path, no_charts):
    first, second = (made(tmp_path / name) for name in "ab")
    (tmp_path / "link").symlink_to(first.path)
    (tmp_path / "notes.html").write_text("<title>My notes</title>")
    with pytest.raises(InputError, match="is not an earlier report"):
        report(first.path, output=tmp_path / "notes.html")
    report(first.path, output=first.report_file)
    for runs in ([first.path, second.path], [second.path]):
        with pytest.raises(InputError, match="is the report of the run"):
            report(runs, output=tmp_path / "link/report.html")


def test_les_is_not_ranked_across_other_scores_and_a_renamed_set_is_renamed_in_the_notes(tmp_path):
    runs = [
        made(tmp_path / "a", method="erm", detectors={"hpm": mean(70)}),
        made(tmp_path / "b", method="oe", detectors={"hpm": mean(75), "msp": mean(60)}),
    ]
    table = methods.methods_table(shown(runs))
    [les] = [one for one in table.columns if one.title.value == "LES"]
    assert not any(cell.place for cell in les.cells) and "so it does not compare" in table.explanation
    name = next(iter(runs[0].scores["hpm"].ood))
    assert f"{name} (" not in methods.methods_table(shown(runs, names={name: "Other"})).explanation
