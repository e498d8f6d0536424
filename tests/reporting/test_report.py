import csv
import json
import os
import re
import shutil

import numpy as np
import pytest
from sklearn.metrics import roc_curve

from ltood.evaluation.thresholds import Scores
from ltood.reporting import tables
from ltood.reporting.cost_figure import pareto_front
from ltood.reporting.figures import mean_roc
from ltood.reporting.paper import paper_rows
from ltood.reporting.runs import Run, compare
from tests.support import ltood_in_process, results

HOSTILE = "=<script>alert(1)</script> & $x_{$|\\input"


def variant(run, model_id, seconds=36, hardware="GPU A", data="one", **changes):
    found = results(run) | {"model_id": model_id} | changes
    found["cost"] |= {"train_seconds": seconds, "device_name": hardware}
    found["data"]["id"] = data
    return found


def test_seeds_share_a_row_and_other_data_or_hardware_do_not(run):
    def made(model_id, les, **changes):
        return Run(run, variant(run, model_id, les=les, **changes))

    first, second = compare(
        [
            made("a", 1.0),
            made("b", 2.0),
            made("b", 2.0),  # the same weights again
            made("c", 3.0, method="oe", recipe="oe"),
            made("d", 9.0, hardware="GPU B", name="fast"),
            made("e", 9.0, data="two"),
        ]
    )
    table = tables.main_table(first)
    assert [[row[0].value, row[1].value, row[-2].value, row[-2].best] for row in table.rows] == [
        ["pc_erm (demo)", "2", "1.50 ± 0.71", False],
        ["oe", "1", "3.00", True],
        ["pc_erm (fast)", "1", "9.00", False],
    ]
    assert table.header[-1] == "Hardware" and len(first.by_hardware()) == 2 and len(second.models) == 1


def test_the_pareto_front():
    assert pareto_front([(3, 80), (1, 70), (2, 65), (3, 90), (9, 90)]) == [(1, 70), (3, 90)]


def test_roc_curves_are_scikit_learns():
    rng = np.random.default_rng(0)
    known, ood = rng.normal(size=100), rng.normal(1, size=70)
    scores = Scores(known, {"a": ood}, known, np.zeros(100, int), {"a": np.full(70, -1)}, None, None)
    fpr, tpr, _ = roc_curve(np.arange(170) >= 100, np.r_[known, ood], drop_intermediate=False)
    grid = np.linspace(0, 1, 21)
    assert mean_roc(scores, grid) == pytest.approx([tpr[fpr <= x + 1e-9].max() for x in grid])


def test_the_papers_rows():
    row = paper_rows("cifar100_lt")[-1]
    assert (row.name, row.auroc, row.accuracy, round(60 * row.hours)) == ("PC-ERM", 78.35, 51.91, 4)


@pytest.fixture(scope="module")
def report(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    for name, changes in {
        "a": {"warnings": ["Of all."]},
        "b": {"seconds": 40, "warnings": ["Of all.", "Of one."]},
        "c": {"seconds": 300, "method": HOSTILE, "recipe": "x", "warnings": ["Of all."]},
    }.items():
        shutil.copytree(run, folder / "runs" / name, ignore=shutil.ignore_patterns("wandb", "*.ckpt", "detectors"))
        (folder / "runs" / name / "results.json").write_text(json.dumps(variant(run, name, **changes)))
    mistakes = json.loads((run / "mistakes.json").read_text())
    mistakes["rejected"][0] |= {"file": '"><script>alert(2)</script>', "caption": HOSTILE}
    (folder / "runs/c/mistakes.json").write_text(json.dumps(mistakes))
    (folder / "runs/unfinished").mkdir()
    options = ["--output", folder / "report.html", "--export", folder, "--paper", "cifar10_lt"]
    assert ltood_in_process("report", *sorted((folder / "runs").iterdir()), *options) == 0
    return folder


def test_a_warning_stands_once_and_names_its_models_unless_all_have_it(report):
    assert re.findall('"notice">(.*Of .*)</p>', (report / "report.html").read_text()) == ["Of all.", "pc_erm: Of one."]


def test_exports_keep_names_as_text_and_the_page_works_in_a_browser(report, run):
    assert r"=\textless{}script\textgreater{}" in (latex := (report / "table.tex").read_text())
    assert r"\& \$x\_\{\$\textbar{}\textbackslash{}input" in latex and r"\textbf{" in latex
    assert r"=\<script\>alert(1)\</script\> \& \$x\_{\$\|\\input" in (report / "table.md").read_text()
    row = list(csv.DictReader((report / "table.csv").read_text().splitlines()))[-1]
    assert row["model"] == f"'{HOSTILE}"
    assert float(row["auroc"]) == results(run)["detectors"][row["detector"]]["sets"][row["ood_set"]]["auroc"]
    assert (report / "cost.pdf").read_bytes().startswith(b"%PDF") and len(list(report.glob("01-*/*.pdf"))) == 6
    assert "<script" not in (report / "report.html").read_text()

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
        assert page.locator(".charts img").count() == 12 and page.locator(".gallery img").count() > 4
        assert HOSTILE in page.locator("table").first.inner_text()
        assert "not measured here" in page.locator("section").last.inner_text()
        for width in (1366, 375):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert faults == [] and all(url.startswith(("file:", "data:")) for url in requests)
