"""What makes `benchmarks/equal_cost.py` fair."""

from argparse import Namespace

import pytest
import yaml

from benchmarks import equal_cost
from benchmarks.equal_cost import PASSES, Plan
from ltood.cli.configs import find_config
from ltood.cli.parser import RunCLI


@pytest.mark.parametrize(("method", "batch"), [("pc_erm", 256), ("erm", 256), ("pascl", 85), ("patt", 51)])
def test_a_method_keeps_its_loss_and_takes_the_rest_from_the_recipe(method, batch, tmp_path):
    recipe = yaml.safe_load(find_config("cifar100_lt_cpu").read_text())
    (file := tmp_path / "plan.yaml").write_text(yaml.safe_dump(equal_cost.overlay(Plan(method, 0.5, 70), recipe)))
    cli = RunCLI("train", ["--config", "cifar100_lt_cpu", "--config", str(file)])
    model = cli.model
    assert (model.title, model.backbone, model.early_size, model.augment.trivial) == (method, "narrow", 24, 0.5)
    assert (model.optimizer_config.name, model.optimizer_config.lr, model.optimizer_config.rest_lr) == (
        "muon",
        0.02,
        0.05,
    )
    assert not getattr(model, "label_smoothing", 0)
    assert (cli.datamodule.batch_size, cli.trainer_options["max_steps"]) == (batch, 70)


def test_each_method_gets_three_blind_trials_that_follow_its_own_best_rate(monkeypatch, tmp_path):
    peaks = dict.fromkeys(PASSES, 1) | {"erm": 3, "oe": 0.5, "patt": 0.1}

    def train(plans, folder, options, *extra):
        assert {"--data.test=null", "--data.ood=null"} <= set(extra)
        return {
            plan: {
                "accuracy": {"all": 50 - abs(plan.factor - peaks[plan.method])},
                # Only the paper's six scores count, and fusion would always choose the highest rate.
                "detectors": {"hpm": {"estimate": {"auroc": 70}}, "fusion": {"estimate": {"auroc": 99 * plan.factor}}},
                "cost": {"train_seconds": 10 if plan.factor == 0.5 else 25},
            }
            for plan in plans
            if (plan.method, plan.factor) != ("eat", 1)  # it diverged
        }

    monkeypatch.setattr(equal_cost, "train", train)
    trials = equal_cost.run_trials(Namespace(methods=list(PASSES), trial_steps=100, output=tmp_path))
    chosen = {method: equal_cost.best_trial(method, trials).factor for method in PASSES}
    assert chosen == dict.fromkeys(PASSES, 1) | {"erm": 2, "oe": 0.5, "patt": 0.25, "eat": 0.5}
    assert len(trials) == 3 * len(PASSES) - 1 and equal_cost.steps_a_second("oe", trials) == 10
