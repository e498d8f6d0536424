import shutil

import pytest
import yaml

import ltood
from ltood import files
from ltood.data.sources.standard import read_standard
from tests.support import TINY, ltood_in_process, noise, results

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture
def copy(run, tmp_path):
    return shutil.copytree(run, tmp_path / "runs/a", ignore=shutil.ignore_patterns("wandb"))


def figures(record):
    return {key: value for key, value in record.items() if key != "seconds"}


@pytest.mark.parametrize("keeps_features", [True, False])
def test_a_new_detector_gets_the_figures_of_a_fresh_evaluation(run, copy, tmp_path, embedded, keeps_features):
    if not keeps_features:
        (copy / "bank.npz").unlink()
    assert (
        ltood_in_process("extend", copy.parent, "--detectors", "[knn, {name: hpm, ridge: 1.0e-3, label: other}]") == 0
    )
    assert bool(embedded) != keeps_features
    old, new = results(run), results(copy)
    assert {key: value for key, value in new.items() if key != "detectors"} == {
        k: v for k, v in old.items() if k != "detectors"
    }
    assert {label: new["detectors"][label] for label in old["detectors"]} == old["detectors"]
    fresh = ["--checkpoint", run, "--detectors", "[knn]", "--wandb.mode", "disabled", "--output", tmp_path / "fresh"]
    assert ltood_in_process("evaluate", *fresh) == 0
    assert figures(new["detectors"]["knn"]) == figures(results(tmp_path / "fresh")["detectors"]["knn"])
    assert next(ltood.Predictor(copy, "other")(noise(0))).accepted is False


def test_a_new_set_alone_is_embedded_and_loses_its_copies(run, copy, tmp_path, embedded, monkeypatch):
    (new := tmp_path / "new").mkdir()
    for i in range(9):
        noise(i).save(new / f"{i}.png")
    read_standard("digits", "train", tmp_path).open(0).save(new / "trained.png")
    monkeypatch.chdir(tmp_path)
    assert ltood_in_process("extend", copy, "--data.ood.noise", "new") == 0
    assert sum(embedded) == 10
    old, found = results(run), results(copy)
    assert found["data"]["left_out"] == {"ood_noise": {"train": 1}} and found["data"]["sizes"]["ood_noise"] == 9
    for label, record in old["detectors"].items():
        assert found["detectors"][label]["sets"] | record["sets"] == found["detectors"][label]["sets"]
        assert found["detectors"][label]["threshold"]["value"] == record["threshold"]["value"]

    sets = yaml.safe_load((run / "config.yaml").read_text())["data"]["ood"] | {"noise": str(new)}
    fresh = [
        "--checkpoint",
        run,
        "--data.ood",
        yaml.safe_dump(sets, default_flow_style=True, sort_keys=False, width=9999),
    ]
    assert ltood_in_process("evaluate", *fresh, "--wandb.mode", "disabled", "--output", tmp_path / "fresh") == 0
    expected = results(tmp_path / "fresh")
    assert found["data"]["id"] == expected["data"]["id"] and found["les"] == pytest.approx(expected["les"])
    assert found["detectors"]["hpm"]["mean"] == pytest.approx(expected["detectors"]["hpm"]["mean"])

    (copy / "bank.npz").unlink()  # the added set is found again too, and a repeated command changes nothing
    assert ltood_in_process("extend", copy, "--data.ood.noise", "new", "--detectors", "odin") == 0
    assert list(results(copy)["detectors"]["odin"]["sets"]) == list(sets)


def test_a_cost_is_added_only_where_there_is_none(run, copy, tmp_path, capsys):
    (copy / "results.json").write_text(
        (run / "results.json").read_text().replace('"train_seconds": ', '"train_seconds": null, "x": ')
    )
    shutil.copytree(run, tmp_path / "runs/b")
    assert ltood_in_process("extend", copy, tmp_path / "runs/b", "--train_seconds", 36) == 2
    assert "has a cost already" in capsys.readouterr().err and results(copy)["cost"]["train_seconds"] is None
    assert ltood_in_process("extend", copy, "--train_seconds", 36) == 0
    found = results(copy)
    assert found["cost"]["stated"] and 10 ** found["les"] == pytest.approx(found["best"]["auroc"] / 0.01)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--detectors", "[{name: hpm, ridge: 1}]"], "has hpm already, with other settings"),
        (["--data.ood.photos", "mnist"], "has an OOD set named photos already"),
        (["--data.ood.again", "digits:test"], "are copies of images in data.test"),
        (["--data.ood.again", "photos:test"], "would then count twice"),
        (["--data.ood.gone", "nowhere/"], "does not exist"),
        ([], "Nothing to add"),
    ],
)
def test_refusals_change_nothing(run, copy, capsys, args, message):
    assert ltood_in_process("extend", copy, *args) == 2
    assert message in capsys.readouterr().err and results(copy) == results(run)


def test_a_kill_before_the_results_leaves_the_old_run_whole(run, copy, monkeypatch):
    write = files.write

    def dying(path, content):
        if path.name == "results.json":
            raise KeyboardInterrupt
        write(path, content)

    args = ["extend", copy, "--data.ood.more", "{path: 'photos:aux', limit: 20}", "--detectors", "knn"]
    with monkeypatch.context() as patch:
        patch.setattr(files, "write", dying)
        assert ltood_in_process(*args) == 130
    assert results(copy) == results(run) and next(ltood.Predictor(copy)(noise(0))).error is None
    assert ltood_in_process("extend", copy, "--detectors", "max_logit") == 0
    assert list(results(copy)["detectors"]["max_logit"]["sets"]) == ["other_digits", "photos"]
    assert ltood_in_process(*args) == 0


def test_a_failed_diagnostic_costs_no_result(tmp_path, monkeypatch):
    monkeypatch.setattr("ltood.evaluation.summary.geometry", lambda *args: 1 / 0)
    monkeypatch.setattr("ltood.evaluation.summary.worst_mistakes", lambda *args: 1 / 0)
    assert ltood_in_process("train", *TINY, "--detectors", "[hpm]", "--output", tmp_path) == 0
    assert results(tmp_path)["geometry"] is None and any("geometry" in text for text in results(tmp_path)["warnings"])


def test_a_crash_in_a_detector_keeps_the_others_fails_the_command_and_moves_no_les(tmp_path, monkeypatch, capsys):
    command = ["train", *TINY, "--detectors", "[hpm, msp]", "--output", tmp_path]
    with monkeypatch.context() as patch:
        patch.setattr(type(ltood.create_detector("hpm")), "learn", lambda *args: 1 / 0)
        assert ltood_in_process(*command) == 1
        assert "hpm failed (ZeroDivisionError" in capsys.readouterr().err
        found = results(tmp_path)
        assert list(found["detectors"]) == ["msp"] and list(found["failed"]) == ["hpm"] and not found["skipped"]
        assert found["les"] is None and found["best"] is None
        assert ltood_in_process(*command) == ltood_in_process("extend", tmp_path, "--detectors", "hpm") == 1
    assert ltood_in_process("extend", tmp_path, "--detectors", "hpm") == 0
    assert results(tmp_path)["les"] > 0 and not results(tmp_path)["failed"] and ltood_in_process(*command) == 3


def test_a_set_may_be_called_val(copy):
    assert ltood_in_process("extend", copy, "--data.ood.val", "{path: 'photos:aux', limit: 20}") == 0
    assert ltood_in_process("extend", copy, "--detectors", "knn") == 0
    assert list(results(copy)["detectors"]["knn"]["sets"]) == ["other_digits", "photos", "val"]


def test_repeating_it_draws_the_report_that_a_kill_left_old(copy, monkeypatch):
    drawn = []
    assert ltood_in_process("extend", copy, "--detectors", "knn") == 0
    monkeypatch.setattr("ltood.reporting.publish.write_report", lambda _, path, *more: drawn.append(path))
    assert ltood_in_process("extend", copy, "--detectors", "knn") == 0
    assert drawn == [copy / "report.html"]
