import csv
import os
import re
import shutil

import numpy as np
import pytest
from lightning.pytorch.loggers import CSVLogger
from sklearn.metrics import roc_curve

from ltood.api.finished import Run
from ltood.metrics.thresholds import Scores
from ltood.reporting.figures.cost import cost_charts, pareto_front
from ltood.reporting.figures.models import mean_roc
from ltood.reporting.grouping.comparison import compare
from ltood.reporting.grouping.presentation import paper_rows
from ltood.reporting.outputs import export
from ltood.reporting.publish import publish
from ltood.reporting.tables import decisions, ranking
from tests.reporting.folders import CLASSES, as_text, made, stored
from tests.support import ltood_in_process, python

HOSTILE = "=<script>alert(1)</script> & $x_{$|\\input"
VERDICT = "No detector tells known images from unknown ones."
ESTIMATE = {"on": "classes left out", "auroc": 87.14, "spread": 4.26, "far_auroc": 99.31}


def test_the_pareto_front():
    assert pareto_front([(3, 80), (1, 70), (2, 65), (3, 90), (9, 90)]) == [(1, 70), (3, 90)]


def test_roc_curves_are_scikit_learns():
    rng = np.random.default_rng(0)
    known, ood = rng.normal(size=100), rng.normal(1, size=70)
    scores = Scores(known, {"a": ood}, known, np.zeros(100, int), {"a": np.full(70, -1)}, None, np.ones(1, int))
    fpr, tpr, _ = roc_curve(np.arange(170) >= 100, np.r_[known, ood], drop_intermediate=False)
    grid = np.linspace(0, 1, 21)
    assert mean_roc(scores, grid) == pytest.approx([tpr[fpr <= x + 1e-9].max() for x in grid])


def test_the_papers_rows():
    row = paper_rows("cifar100_lt")[-1]
    assert (row.name, row.auroc, row.accuracy, round(60 * row.hours)) == ("PC-ERM", 78.35, 51.91, 4)


def test_every_view_carries_the_verdict_the_copies_the_warnings_and_an_early_stop(tmp_path, capsys):
    folder = made(
        tmp_path / "run",
        data={"left_out": {"test": {"train": 305}, "val": {"train": 2}}},
        warnings=["Near chance."],
        verdict=VERDICT,
        progress={"steps": 9, "planned_steps": 80},
    )
    options = ["--output", tmp_path / "r.html", "--export", tmp_path, "--figures", "svg"]
    assert ltood_in_process("report", folder, *options) == 0
    printed = [capsys.readouterr().out]
    publish(folder, [], 0)
    printed.append(capsys.readouterr().out)
    printed.append(str(Run(folder.path)))
    assert all(view.strip().startswith(VERDICT) for view in printed)
    written = [path.read_text() for path in tmp_path.rglob("*") if path.suffix in (".html", ".md", ".tex", ".csv")]
    assert len(written) == 15
    for view in printed + written:
        for said in (VERDICT, "copies", "307 in all: 305 in test", "Near chance.", "stopped early at step 9 of 80"):
            assert said in view
        assert "354" in view or "Test images" in view or "digits " in view


def test_one_folder_of_photos_gives_a_whole_report_with_estimates_for_measurements(tmp_path, capsys):
    folder = made(
        tmp_path,
        ood_images=0,
        detectors={"msp": {"estimate": ESTIMATE}},
        data={"tested_on": "cross-validation"},
        calibration={"on": "cross-validation", "images": 354},
        cost={"excludes": "dinov2", "cached_images": 1200},
        default_reason="It has the best estimate.",
        evidence={"summary": "The first BatchNorm fits."},
    )
    publish(folder, [], 0, verbose=True)
    out, err = capsys.readouterr()
    assert "failed" not in err
    for view in (out, folder.report_file.read_text()):
        for said in ("Estimated AUROC", "87.1", "4.3", "99.3", "It has the best estimate.", "BatchNorm fits"):
            assert said in view
        for said in ("There is no test set", "set the threshold", "no OOD set", "36.0", "1,200 training images"):
            assert said in view
        assert "FPR95" not in view and "None" not in view and "LES is" not in view
    assert ltood_in_process("report", folder, "--output", tmp_path / "r.html", "--export", tmp_path / "ex") == 0
    [row] = csv.DictReader((tmp_path / "ex/table.csv").read_text().splitlines())
    assert (row["auroc"], row["estimate/auroc"], row["tested_on"]) == ("", "87.14", "cross-validation")
    assert "87.1 (estimate)" in (tmp_path / "ex/table.md").read_text()


def test_classes_confusions_and_choices_of_keep(tmp_path):
    run = compare([made(tmp_path)])[0].groups[0].first
    scores = stored().scores["hpm"]
    ranked = np.sort(scores.calibration)
    rejected = scores.test > ranked[int(np.ceil(0.95 * (len(ranked) + 1))) - 1]
    rates = {name: 100 * rejected[scores.labels == label].mean() for label, name in enumerate(CLASSES)}
    rows = as_text(decisions.class_table(run))
    assert {row["Class"]: row["Rejected"] for row in rows} == {name: f"{rate:.1f}" for name, rate in rates.items()}
    assert rows[0]["Class"] == max(rates, key=rates.get)
    [kiwi] = [row for row in rows if row["Class"] == "kiwi"]
    assert (kiwi["Training images"], kiwi["Test images"], kiwi["Accuracy"]) == ("14", "52", "61.5")
    assert as_text(decisions.confusion_table(run.results)) == [
        {"Class": "kiwi", "Taken for": "fig", "Images": "17 of 52"}
    ]

    keeps = {row["Keep"]: row for row in as_text(decisions.keep_table(run))}
    assert keeps["95 (this run)"]["Most often rejected"].startswith(rows[0]["Class"])
    threshold = ranked[int(np.ceil(0.8 * (len(ranked) + 1))) - 1]
    assert keeps["80"]["ID rejected"] == f"{100 * np.mean(scores.test > threshold):.1f}"
    assert keeps["80"]["OOD caught"] == f"{100 * np.mean(scores.ood['digits'] > threshold):.1f}"


def test_one_ood_image_has_its_size_and_a_wide_interval_beside_it(tmp_path):
    [group] = compare([made(tmp_path, ood_images=1)])[0].groups
    assert "digits (n=1)" in export.markdown(ranking.detector_table(group))
    low, high = map(float, ranking.interval_table(group).rows[0][2].value.split(" to "))
    assert high - low > 70


@pytest.mark.parametrize("is_stated", [False, True])
def test_a_stated_cost_is_not_called_measured(is_stated, tmp_path):
    [comparison] = compare([made(tmp_path, cost={"stated": is_stated})])
    [chart] = cost_charts(comparison)
    legend = [entry.get_text() for entry in chart.figure.legends[0].get_texts()]
    table = export.markdown(ranking.study_table([comparison]))
    assert ("Measured here" in legend) == ("Timed on" in table) == ("36.0 (stated)" not in table) == (not is_stated)


def test_a_fault_in_drawing_or_in_one_logger_costs_nothing_else(tmp_path, monkeypatch, capsys):
    def fail(*args):
        raise RuntimeError("no\nfont")

    monkeypatch.setattr("ltood.reporting.publish.write_report", fail)
    broken, working = (CSVLogger(tmp_path, name) for name in ("broken", "working"))
    broken.log_metrics = fail
    publish(made(tmp_path / "run", auroc=71.5), [broken, working], 3)
    out, err = capsys.readouterr()
    assert [line.partition(" The results")[0] for line in err.splitlines()] == [
        "Drawing the report failed (no font).",
        "Logging to CSVLogger failed (no font).",
    ]
    assert "71.50" in out and "Report:" not in out
    [logged] = csv.DictReader((tmp_path / "working/version_0/metrics.csv").read_text().splitlines())
    assert (logged["hpm/auroc"], logged["step"]) == ("71.5", "3")


def test_a_report_needs_neither_torch_nor_lightning(tmp_path):
    code = "import sys, ltood.cli; status = ltood.cli.run('report', sys.argv[1:]); "
    code += "print(status, {'torch', 'lightning'} & set(sys.modules))"
    _, output = python("-c", code, stored(), "--output", tmp_path / "r.html")
    assert output.endswith("0 set()\n"), output


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    geometry = stored().results["geometry"]
    made(folder / "runs/a", seed=0, warnings=["Of all.", "Of a method."], geometry=geometry)
    made(folder / "runs/b", seed=1, warnings=["Of all.", "Of a method.", "Of one."], cost={"train_seconds": 40})
    hostile = made(folder / "runs/c", method=HOSTILE, warnings=["Of all."], data={"classes": [HOSTILE] * 7})
    mistakes = stored().read_mistakes()
    mistakes["rejected"][0] |= {"file": '"><script>alert(2)</script>', "caption": HOSTILE}
    hostile.write_mistakes(mistakes)
    (folder / "runs/unfinished").mkdir()
    options = ["--output", folder / "report.html", "--export", folder, "--paper", "cifar10_lt"]
    assert ltood_in_process("report", *sorted((folder / "runs").iterdir()), *options) == 0
    return folder


def test_a_warning_stands_once_and_names_its_runs_unless_all_have_it(report):
    found = re.findall('"notice">(.*Of .*)</p>', (report / "report.html").read_text())
    assert found == ["Of all.", "pc_erm: Of a method.", "b: Of one."]


def test_exports_keep_names_as_text(report):
    assert r"=\textless{}script\textgreater{}" in (latex := (report / "table.tex").read_text())
    assert r"\& \$x\_\{\$\textbar{}\textbackslash{}input" in latex and r"\textbf{" in latex
    assert r"=\<script\>alert(1)\</script\> \& \$x\_{\$\|\\input" in (report / "table.md").read_text()
    row = list(csv.DictReader((report / "table.csv").read_text().splitlines()))[-1]
    assert row["model"] == f"'{HOSTILE}"
    assert float(row["auroc"]) == stored().results["detectors"]["hpm"]["sets"][row["ood_set"]]["auroc"]
    assert (report / "cost.pdf").read_bytes().startswith(b"%PDF") and len(list(report.glob("01-*/*.pdf"))) == 6
    assert "<script" not in (report / "report.html").read_text()


def test_the_page_works_in_a_browser(report):
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    if not browser and not os.environ.get("CI"):
        pytest.skip("no Chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=browser) as chromium:
        page, requests, faults = chromium.new_page(offline=True), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: faults.append(message.text))
        page.goto((report / "report.html").as_uri())
        for summary in page.locator("summary").all():
            summary.click()
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert page.locator(".charts img").count() == 9 and page.locator(".gallery img").count() > 4
        assert HOSTILE in page.locator("table").first.inner_text()
        assert "PC-ERM‡" in page.locator("table").first.inner_text()
        for width in (1366, 375):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert faults == [] and all(url.startswith(("file:", "data:")) for url in requests)
