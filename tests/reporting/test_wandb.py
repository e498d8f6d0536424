import json
import os
import re

import pytest
import wandb

from tests.support import TINY, ltood_in_process, python, results, serving

KEY = "0123456789abcdef" * 2 + "01234567"


def read_back(folder):
    [offline] = (folder / "wandb").glob("offline-run-*")
    status, output = python("-m", "wandb", "leet", "inspect", "--summary", "--json", offline)
    assert status == 0, output
    return json.loads(output[output.index("{") :]), offline


def names_in(panel):
    config = panel["config"]
    if panel["viewType"] == "Vega2":
        return re.findall(r'"tableKey", "value": "([^"]+)"', json.dumps(config))
    if panel["viewType"] == "Weave":
        return re.findall(r'"val": "([^"]+)"', json.dumps(config))
    listed = [*config.get("metrics", []), *config.get("mediaKeys", []), config.get("xAxis"), config.get("yAxis")]
    legend = re.findall(r"\$\{(config:\w+)\}", config.get("legendTemplate", ""))
    return [re.sub(r"^summary(:|_metrics\.)", "", name) for name in listed + legend if name]


def test_a_run_without_credentials_logs_offline_every_key_that_the_dashboard_names(run, capsys):
    logged, offline = read_back(run)
    found, summary = results(run), logged["summary"]
    assert logged["exit_code"] == 0 and logged["config"]["data"]["batch_size"] == 32
    assert summary["les"] == found["les"] and summary["cost/train_seconds"] == found["cost"]["train_seconds"]
    assert summary["hpm/sets/photos/fpr95_id"] == found["detectors"]["hpm"]["sets"]["photos"]["fpr95_id"]
    [table] = (offline / "files/media/table").glob("results*")
    assert ["hpm", "mean", found["detectors"]["hpm"]["mean"]["auroc"]] in [
        r[:3] for r in json.loads(table.read_text())["data"]
    ]
    assert len(list((offline / "files/media/images").rglob("*.png"))) >= 7
    curve = json.loads(python("-m", "wandb", "leet", "history", "--keys", "train/loss", offline)[1])
    assert len(curve["rows"]) == 8

    capsys.readouterr()
    assert ltood_in_process("dashboard", "--entity", "e", "--project", "p", "--dry_run") == 0
    sections = json.loads(capsys.readouterr().out)["section"]["panelBankConfig"]["sections"]
    panels = [panel for section in sections for panel in section["panels"]]
    assert panels[0]["config"]["xAxisLogScale"] and all(names_in(panel) for panel in panels)
    named = {name for panel in panels for name in names_in(panel)}
    assert len(named) > 25 and {"detectors", "accuracy/all"} <= named
    missing = named - summary.keys() - {f"config:{key}" for key in logged["config"]}
    assert missing == {"report/methods", "report/table", "report/cost"}  # `ltood report --wandb` logs these
    [table] = (offline / "files/media/table").glob("detectors*")
    assert [row[:2] for row in json.loads(table.read_text())["data"]] == [
        [label, record["mean"]["auroc"]] for label, record in found["detectors"].items()
    ]


def test_evaluate_logs_the_same_keys_and_says_how_to_sync(run, tmp_path, capsys):
    assert ltood_in_process("evaluate", "--checkpoint", run, "--output", tmp_path) == 0
    assert f"wandb sync {tmp_path}/wandb/offline-run-" in capsys.readouterr().err
    trained, evaluated = (read_back(folder)[0] for folder in (run, tmp_path))
    assert all(re.match("train|val/|epoch", key) for key in trained["summary"].keys() - evaluated["summary"].keys())
    assert all(evaluated["config"][key] == trained["config"][key] for key in ("method", "dataset", "data_id"))


@pytest.mark.parametrize("off", [["--wandb.mode", "disabled"], ["--wandb.mode", "auto", "--trainer.logger", "false"]])
def test_it_can_be_turned_off(off, tmp_path, no_report):
    assert ltood_in_process("train", *TINY, *off, "--output", tmp_path) == 0
    assert not (tmp_path / "wandb").exists()


def test_a_server_that_refuses_the_key_costs_nothing_and_the_key_is_written_nowhere(tmp_path):
    asked = []
    with serving(lambda path, body: asked.append(path) or (401, b'{"errors": [{"message": "no"}]}', None)) as url:
        env = os.environ | {"WANDB_BASE_URL": url, "WANDB_API_KEY": KEY}
        status, output = python("train.py", *TINY, "--wandb.mode", "auto", "--output", tmp_path, env=env)
    assert status == 0 and asked and "could not start online" in output and KEY not in output, output
    assert read_back(tmp_path)[0]["summary"]["les"] == results(tmp_path)["les"]
    assert not any(KEY.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


@pytest.mark.parametrize("broken", ["init", "log", "finish"])
def test_a_failure_at_any_point_loses_no_run(broken, tmp_path, monkeypatch, capsys, no_report):
    def fail(*args, **options):
        raise RuntimeError(f"refused {KEY}")

    monkeypatch.setattr("ltood.reporting.figures.models.model_charts", lambda run: [])
    with monkeypatch.context() as patch:
        patch.setattr(wandb if broken == "init" else wandb.Run, broken, fail)
        assert ltood_in_process("train", *TINY, "--wandb.mode", "offline", "--output", tmp_path) == 0
    wandb.finish()
    assert "W&B failed (refused ***)" in capsys.readouterr().err and results(tmp_path)["les"]
