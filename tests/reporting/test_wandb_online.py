"""The real wandb client against a server on loopback."""

import json
import shlex
import time

import pytest
import wandb

from ltood.api.report import report
from ltood.reporting.grouping.comparison import compare
from ltood.reporting.outputs.tracking import SafeWandbLogger, Tracking
from ltood.reporting.publish import publish
from tests.reporting.folders import made
from tests.reporting.wandb_server import WandbServer
from tests.support import ltood_in_process, python, serving


@pytest.fixture
def server(monkeypatch):
    stand_in = WandbServer()
    with serving(stand_in.respond) as url:
        monkeypatch.setenv("WANDB_BASE_URL", url)
        monkeypatch.setenv("WANDB_API_KEY", "0123456789" * 4)
        monkeypatch.setenv("WANDB_X_DISABLE_STATS", "true")
        wandb.teardown()  # wandb reads its environment once
        yield stand_in
        wandb.teardown()


def attempt(folder, losses, status, mode="auto"):
    logger = SafeWandbLogger(Tracking(mode), folder)
    logger.start({"keep": 95})
    for loss in losses:
        logger.log_metrics({"train/loss": loss}, step=10 - loss)
    logger.finish(status)


def test_with_credentials_a_resumed_training_continues_its_run(server, tmp_path, capsys):
    attempt(tmp_path, [9, 8], status=1)
    attempt(tmp_path, [7, 6], status=0)
    [run] = server.runs.values()
    assert run.curve("train/loss") == [9, 8, 7, 6] and run.curve("_step") == [0, 1, 2, 3]
    assert run.exit_code == 0 and json.loads(run.config)["keep"]["value"] == 95
    assert "/team/ltood/runs/" in capsys.readouterr().err


def test_the_printed_command_uploads_offline_attempts_as_one_whole_run(server, tmp_path, capsys):
    attempt(tmp_path, [9, 8], status=1, mode="offline")
    time.sleep(1)  # wandb names an attempt's folder by the second
    attempt(tmp_path, [7, 6], status=0, mode="offline")
    assert not server.runs
    status, output = python("-m", *shlex.split(capsys.readouterr().err.partition("wandb login && ")[2]), cwd=tmp_path)
    assert status == 0, output
    [run] = server.runs.values()
    assert run.curve("train/loss") == [9, 8, 7, 6] and run.curve("_step") == [0, 1, 2, 3]


def test_a_finished_run_is_logged_with_its_words_and_tables(server, tmp_path, no_report, monkeypatch):
    monkeypatch.setattr("ltood.reporting.figures.models.model_charts", lambda run: [])
    folder = made(
        tmp_path,
        verdict="Nothing separates.",
        warnings=["Near chance."],
        data={"left_out": {"test": {"train": 305}}},
        progress={"steps": 9, "planned_steps": 80},
        detectors={"msp": {"estimate": {"on": "ood_val", "auroc": 87.0, "spread": 4.0, "far_auroc": None}}},
        auroc=71.5,
    )
    logger = SafeWandbLogger(Tracking(), tmp_path)
    logger.start({})
    publish(folder, [logger], 9)
    logger.finish(0)
    [run] = server.runs.values()
    summary = json.loads(run.summary)
    expected = {"verdict": "Nothing separates.", "data/copies_left_out": 305, "stopped_early": True}
    expected |= {"default/detector": "msp", "default/auroc": 71.5, "msp/estimate/auroc": 87, "data/images/test": 354}
    assert {key: summary.get(key) for key in expected} == expected
    assert "Near chance." in summary["warnings"] and summary["default/worst_classes"].startswith("kiwi (15% of 52)")
    assert [summary[table]["nrows"] for table in ("results", "classes", "keep", "confusions")] == [2, 7, 5, 1]
    assert json.loads(run.config)["method"]["value"] == "pc_erm (stopped early at step 9 of 80)"
    assert run.curve("cost/device_hours") == [0.01] and run.curve("best/auroc") == [71.5]


def test_ablations_get_the_reports_row_names_and_never_share_a_curve(server, tmp_path, no_report, monkeypatch):
    monkeypatch.setattr("ltood.reporting.figures.models.model_charts", lambda group: [])
    monkeypatch.setattr("ltood.reporting.figures.cost.cost_charts", lambda comparison: [])
    keys = ["model.tau", "trainer.max_epochs"]
    study = [(0.5, 1, keys), (0.5, 9, keys), (1.0, 9, keys), (0.1, 9, []), (0.2, 9, [])]
    folders = []
    for tau, epochs, varied in study:
        folders.append(made(tmp_path / f"{tau}-{epochs}", settings=dict(zip(keys, (tau, epochs), strict=True))))
        logger = SafeWandbLogger(Tracking(varied=varied), folders[-1].path)
        logger.start({})
        publish(folders[-1], [logger], 9)
        logger.finish(0)
    rows, curves = ([json.loads(run.config)[key]["value"] for run in server.runs.values()] for key in ("row", "curve"))
    assert rows[:3] == [group.name for group in compare(folders[:3])[0].groups]
    assert curves[0] == curves[1] and len(set(curves)) == 4


def test_a_report_is_one_run_that_a_repeat_updates_beside_the_users_own(server, tmp_path, monkeypatch):
    monkeypatch.setattr("ltood.reporting.outputs.html.write_report", lambda *args: None)
    options = {"output": tmp_path / "r.html", "baseline": "erm", "wandb": True}
    with wandb.init(id="own", dir=tmp_path) as own:
        for methods in (["erm", "oe"], ["erm", "oe", "patt"]):
            report([made(tmp_path / method, method=method).path for method in methods], **options)
        own.log({"loss": 1})
    [sent] = [run for name, run in server.runs.items() if name != "own"]
    summary = json.loads(sent.summary)
    assert [summary[f"report/{name}"]["nrows"] for name in ("methods", "table", "differences", "results")] == [
        3,
        3,
        2,
        6,
    ]
    assert summary["report/cost"]["format"] == "png" and server.runs["own"].curve("loss") == [1]


def test_a_server_that_fails_midway_holds_nothing_up_and_gets_the_run_later(server, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("ltood.reporting.outputs.tracking.FINISH_SECONDS", 1)
    logger = SafeWandbLogger(Tracking(), tmp_path)
    logger.start({})
    server.failure = 503
    logger.log_metrics({"train/loss": 1}, 0)
    logger.finish(0)
    wandb.teardown()
    [run] = server.runs.values()
    assert server.refused and run.curve("train/loss") == []
    server.failure = None
    status, output = python("-m", *shlex.split(capsys.readouterr().err.partition("To try again: ")[2]), cwd=tmp_path)
    assert status == 0 and run.curve("train/loss") == [1], output


def test_the_dashboard_is_created_once_and_then_replaced(server, capsys):
    for _ in range(2):
        assert ltood_in_process("dashboard", "--entity", "team", "--project", "ood") == 0
        assert capsys.readouterr().out.endswith("/team/ood?nw=ltood\n")
        [view] = server.views.values()
        spec = json.loads(view["spec"])
        assert spec["section"]["panelBankConfig"]["sections"].pop(0)["name"] == "Cost against AUROC"
        view["spec"] = json.dumps(spec)
