"""`ltood compare`, and the tables and curves of a study."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time

import pytest
import yaml

from ltood.api.studies import runner, slots
from ltood.api.studies.grid import Study, shipped_methods
from ltood.errors import InputError
from ltood.reporting.figures.cost import cost_charts
from ltood.reporting.grouping.comparison import compare
from ltood.reporting.tables import ranking
from ltood.reporting.tables.curves import cost_curves, curve_tables
from tests.reporting.folders import as_text, made
from tests.support import QUICK, ROOT, ltood_in_process, results, started

needs_two_cpus = pytest.mark.skipif(sum(map(len, slots.usable_cores())) < 2, reason="there is only one CPU")

# Stands in for `ltood train`. It records what it was given, and waits until a second run has started too.
TRAIN = """
import json, os, pathlib, sys, time
folder = pathlib.Path(sys.argv[-1].removeprefix("--output="))
if folder.name.startswith("oe"):
    sys.exit("error: it needs data.aux")
if folder.exists():
    sys.exit(3)
folder.mkdir(parents=True)
(folder / "seen").write_text(json.dumps({"shared": os.environ.get("LTOOD_SHARED_WITH"), "pid": os.getpid()}))
deadline = time.time() + 20
while "LTOOD_SHARED_WITH" in os.environ and len(list(folder.parent.glob("*/seen"))) < int(os.environ["MEETING"]):
    assert time.time() < deadline, "no other run started"
    time.sleep(0.01)
"""


def planned(capsys, *args):
    """The arguments of each `ltood train`, by its folder's name."""
    assert ltood_in_process("compare", "--output", "runs", *args, "--dry_run") == 0
    commands = [shlex.split(line)[2:] for line in capsys.readouterr().out.splitlines()]
    return {command[-1].rpartition("/")[2]: command for command in commands}


def resolved(capsys, command):
    try:
        status = ltood_in_process("train", *command, "--print_config")
    except SystemExit as stop:
        status = stop.code
    out, err = capsys.readouterr()
    assert not status, err
    return yaml.safe_load(out)


def test_the_grid_has_every_combination_once_and_the_shards_divide_it(capsys):
    args = ["--config", "demo", "--methods", "pc_erm", "pc_erm", "--seeds", 0, 1, "--vary", "model.tau=0.5, 1"]
    args += ["--vary", "model.backbone_args.widths=[8,16],[8, 16, 32]"]
    runs = planned(capsys, *args)
    assert len(runs) == 8 and all(re.fullmatch(r"pc_erm-tau[\d.]+-widths\w+-seed\d", name) for name in runs)
    config = resolved(capsys, list(runs.values())[5])
    model = config["model"]["init_args"]
    assert (config["seed_everything"], model["tau"], model["backbone_args"]["widths"]) == (1, 0.5, [8, 16, 32])
    shards = [planned(capsys, *args, "--shard", f"{part}/3") for part in range(3)]
    assert sorted(name for shard in shards for name in shard) == sorted(runs)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--vary", "model.tau"], "KEY=A,B"),
        (["--vary", "model.tau=1,,2"], "KEY=A,B"),
        (["--vary", "model.tau=1", "--model.tau", 2], "given twice"),
        (["--vary", "seed_everything=1,2"], "--seeds"),
        (["--seed_everything", 3], "--seeds"),
        ([f"--vary=key{n}=0,1,2,3" for n in range(30)], "at most 10,000 runs"),
        (["--methods", "pc_erm", "--vary", "model.rotated=0,1"], "none of these methods has model.rotated"),
        (["--methods", "pat"], "Did you mean 'patt'"),
        (["--shard", "4/4"], "from 0 to N - 1"),
        (["--plugin", "absent.py"], "absent.py does not exist"),
        (["--parallel", 0], "1 or more"),
        (["--parallel", 100_000, "--trainer.accelerator", "cpu"], "a CPU each"),
    ],
)
def test_a_bad_study_is_refused_before_any_run(args, message, tmp_path, capsys):
    assert ltood_in_process("compare", "--config", "demo", "--output", tmp_path / "runs", *args) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "runs").exists()


def test_an_option_is_varied_only_for_the_methods_that_have_it(capsys):
    args = ["--config", "demo", "--methods", "rotmix", "pc_erm", "--vary", "model.rotated=0,0.3"]
    runs = planned(capsys, *args, "--vary", "data.imbalance=5")
    assert list(runs) == [f"{row}-imbalance5-seed0" for row in ("rotmix-rotated0", "pc_erm", "rotmix-rotated0.3")]
    tracking = [resolved(capsys, command)["wandb"] for command in list(runs.values())[:2]]
    assert [one["varied"] for one in tracking] == [["model.rotated", "data.imbalance"], ["data.imbalance"]]
    assert [one["group"] for one in tracking] == ["runs"] * 2


def test_overlays_of_one_method_are_told_apart_and_ones_own_group_stays(tmp_path, capsys):
    (tmp_path / "half.yaml").write_text("model: {tau: 0.5}\nwandb: {group: mine}")
    runs = planned(capsys, "--config", "demo", "--methods", "pc_erm", tmp_path / "half.yaml", "erm")
    tracking = [resolved(capsys, command)["wandb"] for command in runs.values()]
    expected = [("runs", ["model.tau"]), ("mine", ["model.tau"]), ("runs", [])]
    assert [(one["group"], one["varied"]) for one in tracking] == expected


def test_a_dry_run_names_every_run_that_would_fail(run, tmp_path, capsys):
    (tmp_path / "rotmix-rotated0-seed1").mkdir()
    shutil.copy(run / "config.yaml", tmp_path / "rotmix-rotated0-seed1")
    args = ["--config", "demo", "--methods", "rotmix", "oe", "--vary", "model.rotated=0,2", "--data.aux", "null"]
    assert ltood_in_process("compare", *args, "--seeds", 0, 1, "--output", tmp_path, "--dry_run") == 2
    out, err = capsys.readouterr()
    assert len(out.splitlines()) == 6 and "5 of 6 runs would fail" in err and "rotated0-seed0" not in err
    assert [err.count(cause) for cause in ("is a share", "set data.aux", "with another config")] == [2, 2, 1]


def test_an_imagenet_method_is_the_method_and_then_its_recipe(capsys):
    runs = planned(capsys, "--config", "imagenet100_lt", "--methods", "imagenet/patt", "imagenet/patt_no_oe")
    models = [resolved(capsys, command)["model"] for command in runs.values()]
    assert {model["class_path"] for model in models} == {"ltood.methods.PATT"}
    assert [(model["init_args"]["use_aux"], model["init_args"]["epsilon"]) for model in models] == [
        (True, 0.7),
        (False, 0.7),
    ]


def test_a_plug_in_goes_to_every_run_and_its_method_is_found_by_name(tmp_path, capsys):
    plugin = tmp_path / "study_plugin.py"
    plugin.write_text("from ltood.methods import PCERM\n\nclass Focal(PCERM):\n    name = 'focal'\n")
    runs = planned(capsys, "--config", "demo", "--plugin", plugin, "--methods", "erm", "focal")
    assert all(f"--plugin={plugin}" in command for command in runs.values())
    model = resolved(capsys, runs["focal-seed0"])["model"]
    assert (model["class_path"], model["init_args"]["backbone"]) == ("study_plugin.Focal", "narrow")


def test_the_sweeps_command_trains_each_method_with_its_seed_and_budget(capsys):
    sweep = yaml.safe_load((ROOT / "examples/sweep.yaml").read_text())
    values = {name: parameter["values"] for name, parameter in sweep["parameters"].items()}
    assert set(values["methods"]) == {name for name in shipped_methods() if "/" not in name}
    runs = planned(capsys, *sweep["command"][3:-1], "--methods=eat_no_oe", "--seeds=2", f"--vary={values['vary'][0]}")
    config = resolved(capsys, runs["eat_no_oe-max_epochs50-seed2"])
    assert (config["model"]["class_path"], config["model"]["init_args"]["use_aux"]) == ("ltood.methods.EAT", False)
    assert (config["seed_everything"], config["trainer"]["max_epochs"]) == (2, 50)


def test_the_array_example_gives_each_task_its_shard(tmp_path):
    (tmp_path / "ltood").write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m ltood "$@"\n')
    (tmp_path / "ltood").chmod(0o755)
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    env |= {"SLURM_ARRAY_TASK_ID": "1", "SLURM_ARRAY_TASK_COUNT": "2"}
    args = ["--config", "demo", "--seeds", *"0123", "--output", "my runs", "--dry_run"]
    output = subprocess.check_output(["bash", "examples/study.sbatch", *args], env=env, cwd=ROOT, text=True, timeout=60)
    assert re.findall("output=my runs/demo-seed(.)", output) == ["1", "3"]


def test_each_run_gets_gpus_and_whole_cores_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(slots, "usable_cores", lambda: [[core, core + 9] for core in range(9)])
    (tmp_path / "pairs.yaml").write_text("trainer: {devices: 2}")

    def shares(*args, configs=("demo",), parallel=None):
        jobs = Study(list(configs), [], list(range(8)), [], [], list(args)).jobs(tmp_path)
        return slots.share_machine(jobs, parallel)

    assert [slot.environment["CUDA_VISIBLE_DEVICES"] for slot in shares()] == ["4", "5", "6", "7"]
    environment = {"CUDA_VISIBLE_DEVICES": "5", "LTOOD_SHARED_WITH": "3", "OMP_NUM_THREADS": "2"}
    assert shares()[1] == slots.Slot(environment, frozenset({2, 3, 11, 12}))
    pairs = shares(configs=["demo", str(tmp_path / "pairs.yaml")])
    assert [slot.environment["CUDA_VISIBLE_DEVICES"] for slot in pairs] == ["4,5", "6,7"]
    for args in (["--trainer.devices=4"], ["--trainer.devices", "[0, 1]"], ["--trainer.accelerator", "cpu"]):
        assert shares(*args) == [slots.Slot()]
    with pytest.raises(InputError, match="needs 5 GPUs, and there are 4"):
        shares(parallel=5)


@pytest.mark.parametrize("parallel", [1, pytest.param(2, marks=needs_two_cpus)])
def test_finished_runs_are_skipped_and_a_failure_spoils_no_other(parallel, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(runner, "TRAIN", (sys.executable, "-c", TRAIN))
    monkeypatch.setenv("MEETING", "2")
    monkeypatch.setattr("ltood.api.finished.Run", str)  # the stand-in writes no results
    args = ["--config", "demo", *QUICK, "--seeds", 0, 1, "--output", tmp_path, "--no_report", "--parallel", parallel]
    assert ltood_in_process("compare", *args, "--methods", "erm") == 0
    assert ltood_in_process("compare", *args, "--methods", "oe", "erm", "pc_erm") == 1
    out, err = capfd.readouterr()
    assert "2 of 6 runs failed" in err and out.count("Skipped.") == 2 and (out + err).count("it needs data.aux") == 2
    seen = [json.loads(file.read_text())["shared"] for file in tmp_path.glob("*/seen")]
    assert seen == [None if parallel == 1 else "1"] * 4


@needs_two_cpus
def test_ending_a_study_ends_its_runs(tmp_path):
    code = "import sys, ltood.api.studies.runner as r; r.TRAIN = (sys.executable, '-c', sys.argv.pop()); "
    code += "import ltood.cli; ltood.cli.main('compare')"
    args = ["--config", "demo", *QUICK, "--seeds", 0, 1, "--parallel", 2, "--output", tmp_path, TRAIN]
    with started("-c", code, *args, env=os.environ | {"MEETING": "3"}) as study:
        while len(seen := [text for file in tmp_path.glob("*/seen") if (text := file.read_text())]) < 2:
            assert study.poll() is None, study.stdout.read()
            time.sleep(0.05)
        study.terminate()
        assert study.wait(15) == 128 + signal.SIGTERM
        for text in seen:
            with pytest.raises(ProcessLookupError):
                os.kill(json.loads(text)["pid"], 0)


@needs_two_cpus
def test_two_real_runs_side_by_side_become_two_named_rows(tmp_path, capsys):
    args = ["--config", "demo", *QUICK, "--detectors", "hpm", "--vary", "model.tau=0.5,1", "--parallel", 2]
    assert ltood_in_process("compare", *args, "--output", tmp_path) == 0
    out = capsys.readouterr().out
    assert "pc_erm (tau 0.5)" in out and "pc_erm (tau 1)" in out and (tmp_path / "report.html").exists()
    assert results(tmp_path / "demo-tau1-seed0")["cost"]["shared_with"] == 1 and "1 other run shared" in out


def test_one_table_holds_the_imbalances_with_the_varied_settings_and_outliers_as_columns(tmp_path):
    folders = []
    for imbalance in (10, 100):
        data = {"id": f"id{imbalance}", "class_counts": [500] * 6 + [500 // imbalance]}
        for tau in (0.5, 1.0):
            folders.append(
                made(tmp_path / f"{imbalance}-{tau}", data=data, settings={"model.tau": tau}, auroc=70 + tau)
            )
        folders.append(made(tmp_path / f"{imbalance}-oe", data=data, method="oe", settings={"data.aux": "x"}, auroc=60))
    table = ranking.study_table(compare(folders))
    assert [(row["Imbalance"], row["Outliers"], row["tau"], row["hpm"][:4]) for row in as_text(table)] == [
        (imbalance, *rest)
        for imbalance in ("10", "100")
        for rest in [("yes", "1", "60.0"), ("no", "0.5", "70.5"), ("no", "1", "71.0")]
    ]
    assert [row[-1].best for row in table.rows] == [False, True, True] * 2


def budget(folder, method, epochs, seconds, auroc, **settings):
    settings["trainer.max_epochs"] = epochs
    path = folder / f"{method}{settings}"
    return made(path, method=method, settings=settings, cost={"train_seconds": seconds}, auroc=auroc)


def test_a_methods_budgets_are_a_curve_that_is_read_both_ways(tmp_path):
    [comparison] = compare(
        [
            budget(tmp_path, "a", 9, 1000, 80, lr=0.1),
            budget(tmp_path, "a", 1, 10, 60, lr=0.2),
            budget(tmp_path, "b", 1, 10, 70),
            budget(tmp_path, "b", 9, 1000, 74),
            made(tmp_path / "cut", method="b", progress={"steps": 1, "planned_steps": 9}, auroc=50),
            made(tmp_path / "download", method="theirs", cost={"train_seconds": None}, auroc=91),
        ]
    )
    [table] = curve_tables(comparison)
    assert [title.remark for title in table.header[1:]] == [
        *("at 10.0 s", "at 100.0 s", "at 1,000.0 s"),
        *("to AUROC 65", "to AUROC 72", "to AUROC 80"),
    ]
    assert [[cell.value for cell in row] for row in table.rows] == [
        ["a", "60.00", "70.00", "80.00", f"{10**1.5:.1f}", f"{10**2.2:.1f}", "1000.0"],
        ["b", "70.00", "72.00", "74.00", "≤ 10.0", "100.0", "–"],
    ]
    [chart] = cost_charts(comparison)
    [axes] = chart.figure.axes
    lines = [list(line.get_ydata()) for line in axes.lines]
    assert [60, 80] in lines and [70, 74] in lines and [91, 91] in lines and axes.get_ylim()[1] > 91
    assert "theirs" in [text.get_text() for text in axes.texts]
    assert not chart.figure.legends[0].get_window_extent().overlaps(axes.bbox)


def test_costs_that_print_alike_share_a_column(tmp_path):
    [comparison] = compare([budget(tmp_path, "a", 1, 0.27, 60), budget(tmp_path, "a", 9, 0.31, 61)])
    assert [title.remark for title in curve_tables(comparison)[0].header if title.value == "AUROC"] == ["at 0.3 s"]


@pytest.mark.parametrize(
    ("typed", "meant"), [("--paralel=2", "--parallel"), ("--seed", "--seeds"), ("--keep=90", None)]
)
def test_a_mistyped_option_of_compare_is_not_passed_to_the_runs(typed, meant, tmp_path, capsys):
    status = ltood_in_process("compare", "--config", "demo", "--output", tmp_path, "--dry_run", typed)
    out, err = capsys.readouterr()
    assert (status, typed in out, f"Did you mean {meant}?" in err) == ((2, False, True) if meant else (0, True, False))


def test_no_curve_runs_through_a_label(tmp_path):
    """The steep one passes just above the other's end, where that label would go."""
    points = {"steep": (60, 80), "shallow": (66, 69.2)}
    folders = [budget(tmp_path, name, 1, 100, first) for name, (first, _) in points.items()]
    folders += [budget(tmp_path, "steep", 9, 1000, 80), budget(tmp_path, "shallow", 9, 300, 69.2)]
    [chart] = cost_charts(compare(folders)[0])
    chart.figure.draw_without_rendering()
    [axes] = chart.figure.axes
    curves = [line for line in axes.lines if tuple(line.get_ydata()) in points.values()]
    paths = [curve.get_transform().transform_path(curve.get_path()) for curve in curves]
    boxes = [text.get_window_extent() for text in axes.texts if text.get_text() in points]
    assert len(paths) == len(boxes) == 2
    assert not any(path.intersects_bbox(box, filled=False) for path in paths for box in boxes)


def test_other_settings_at_the_same_budget_are_other_curves(tmp_path):
    folders = [budget(tmp_path, "a", epochs, 10 * epochs, 70, tau=tau) for tau in (0, 1) for epochs in (1, 9)]
    curves = cost_curves(compare(folders)[0].groups)
    assert [(curve.name, len(curve.points)) for curve in curves] == [("a (tau 0)", 2), ("a (tau 1)", 2)]
