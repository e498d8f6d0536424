"""The steps and rows of `make gpu-check`."""

from argparse import Namespace
from functools import partial

import pytest

from benchmarks import gpu_check
from benchmarks.gpu_check import Step
from ltood.api.config.parser import RunConfig
from tests.support import results

LAST_LINE = partial(gpu_check.last_lines, 1)


def test_a_step_that_fails_or_finds_no_time_is_named_and_spoils_no_other(run, tmp_path, capsys):
    steps = [
        Step("broken", ["-c", "raise SystemExit(3)"], LAST_LINE),
        Step("quick", ["-c", "print('a'); print('b')"], LAST_LINE),
        Step("trained", ["-c", ""], partial(gpu_check.figures, run)),
    ]
    assert gpu_check.run(steps[1:], tmp_path, minutes=1) == 0
    capsys.readouterr()
    assert gpu_check.run(steps, tmp_path, minutes=1) == 1
    broken, quick, trained = capsys.readouterr().out.splitlines()[2:]
    assert "**Failed** with status 3" in broken and quick == "| quick | b |"
    assert f"`hpm` AUROC {results(run)['detectors']['hpm']['mean']['auroc']:.2f}" in trained

    endless = Step("endless", ["-c", "import time; time.sleep(60)"], LAST_LINE)
    assert gpu_check.run([endless, *steps], tmp_path, minutes=0.005) == 1
    stopped, left, kept, _ = capsys.readouterr().out.splitlines()[2:]
    assert "**Stopped**" in stopped and "**Not run:**" in left and kept == quick


@pytest.mark.parametrize(("place", "epochs"), [(1, 200), (2, 210), (13, 96)])
def test_the_recipes_train_on_the_given_data_alone(place, epochs, tmp_path):
    data = tmp_path / "data.yaml"
    data.write_text("data: {train: a, val: b, test: c, ood: {mine: d}, ood_val: {other: e}}")
    steps = gpu_check.steps_of(
        Namespace(rehearse=False, cifar100=data, cifar10=None, tiny100=None, jpegs=None, output=tmp_path)
    )
    config = RunConfig([str(arg) for arg in steps[place].args[3:]]).resolved()
    assert len(steps) == 19 and config["trainer"]["max_epochs"] == epochs
    assert (config["data"]["ood"], config["data"]["ood_val"]) == ({"mine": "d"}, {"other": "e"})
