"""The terminal says little, and a notebook shows a run's table."""

import re

import matplotlib
import pytest

from ltood.api.finished import Run
from ltood.api.report import report
from ltood.reporting.outputs.terminal import print_threshold
from ltood.reporting.publish import publish
from tests.reporting.folders import SIX_SETS, made

DETECTORS = {name: {} for name in ("fusion", "hpm", "encore", "encore_centred", "energy", "msp", "mahalanobis")}


def tables_in(text):
    return len(re.findall("^-{20,}$", text, re.M))


def widest(text):
    return max(len(line) for line in text.splitlines() if not line.startswith("Report:"))


@pytest.mark.parametrize("sets", [None, SIX_SETS])
def test_a_run_ends_in_one_narrow_table_its_headlines_and_the_path(sets, tmp_path, capsys, no_report):
    folder = made(tmp_path, detectors=DETECTORS, sets=sets, default_reason="It has the best estimate.")
    publish(folder, [], 0)
    brief = capsys.readouterr().out
    assert tables_in(brief) == 1 and widest(brief) <= 100 and len(brief.splitlines()) <= len(DETECTORS) + 13
    assert f"Accuracy (%): {folder.results['accuracy']['all']:.2f}" in brief and "medium-shot" in brief
    assert brief.endswith(f"Report: {folder.report_file}\n") and "best estimate" not in brief
    publish(folder, [], 0, verbose=True)
    full = capsys.readouterr().out
    assert all(said in full for said in ("best estimate", "FPR95 is", "Most often rejected", *(sets or ["digits"])))


def test_a_study_is_one_narrow_table_and_says_a_shared_warning_once(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("ltood.reporting.outputs.html.write_report", lambda *args: None)
    for place, method in enumerate(["a_method_with_a_very_long_name_" * 3, "oe", "erm"]):
        for seed in (0, 1):
            warnings = [f"Accuracy is {9.5 + place + seed}%, near chance (10.0%)."] if place < 2 else []
            made(tmp_path / f"{place}{seed}", method=method, seed=seed, detectors=DETECTORS, warnings=warnings)
    report(tmp_path, output=tmp_path / "r.html")
    table, _, notes = capsys.readouterr().out.partition("Note: ")
    assert tables_in(table) == 1 and widest(table) <= 100
    assert "oe: Accuracy is 9.5 to 11.5%, near chance (10.0%)." in notes and notes.count("near chance") == 1


def test_predict_opens_with_a_few_lines(tmp_path, capsys):
    folder = made(tmp_path, verdict="Nothing separates.")
    point = folder.scores["hpm"].operating_point(90)
    print_threshold(folder, "hpm", point)
    out = capsys.readouterr().out
    assert out.startswith("Nothing separates.") and len(out.splitlines()) == 5
    assert "keep 90%" in out and f"rejected {point['id_rejected']['all']:.1f}%" in out


def test_a_run_shows_its_detectors_by_ood_sets(tmp_path):
    folder = made(tmp_path, detectors={"hpm": {}, "<b>": {}}, sets=SIX_SETS)
    run = Run(tmp_path)
    for view in (str(run), run._repr_html_()):
        for name, figures in folder.results["detectors"]["hpm"]["sets"].items():
            assert name in view and f"{figures['auroc']:.2f}" in view
    assert widest(str(run)) <= 100 and "&lt;b&gt;" in run._repr_html_() and repr(run) == f"Run({str(tmp_path)!r})"
    assert "ID rejected" in str(Run(made(tmp_path / "photos", ood_images=0).path))


def test_a_report_leaves_matplotlib_as_it_was(tmp_path):
    before = matplotlib.rcParams.copy()
    assert report(Run(made(tmp_path / "a").path), output=tmp_path / "r.html") == tmp_path / "r.html"
    assert dict.__eq__(matplotlib.rcParams, before)
