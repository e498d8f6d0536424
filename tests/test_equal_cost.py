"""What makes `benchmarks/equal_cost.py` fair."""

from argparse import Namespace

import pytest

from benchmarks import equal_cost
from benchmarks.equal_cost import PASSES, Plan
from ltood.api.config.parser import RunConfig
from ltood.errors import InputError


@pytest.mark.parametrize(("method", "batch"), [("pc_erm", 256), ("rotmix", 256), ("pascl", 85), ("patt", 51)])
def test_a_method_keeps_its_loss_and_takes_the_rest_from_the_recipe(method, batch, tmp_path, monkeypatch):
    (data := tmp_path / "data.yaml").write_text("data: {train: mine}")
    started = []
    monkeypatch.setattr(equal_cost, "run_jobs", lambda jobs, slots, logs: started.extend(jobs) or jobs)
    equal_cost.train(
        [Plan(method, 0.5, 70)], tmp_path, Namespace(recipe="cifar100_lt_cpu_pc_erm", data=data, parallel=1)
    )
    cli = RunConfig(list(started[0].args))
    model, optimizer, images = cli.model, cli.model.optimizer_config, cli.resolved()["data"]
    assert (model.title, model.backbone, model.early_size, model.augment.trivial) == (method, "narrow", 24, 0.5)
    assert (optimizer.name, optimizer.lr, optimizer.rest_lr) == ("muon", 0.02, 0.05)
    assert not getattr(model, "label_smoothing", 0)
    assert (images["batch_size"], cli.trainer_options["max_steps"]) == (batch, 70)
    assert images["train"] == "mine" and not any(images[key] for key in ("imbalance", "test", "ood", "ood_val"))


def test_a_missing_set_is_named_before_any_training(tmp_path):
    (data := tmp_path / "data.yaml").write_text("data: {train: a, val: b, ood_val: {c: d}, aux: null}")
    equal_cost.check_data(str(data), ["pc_erm", "erm"])
    with pytest.raises(InputError, match=r"data\.yaml lacks data\.aux,"):
        equal_cost.check_data(str(data), ["pc_erm", "oe"])


def test_each_method_gets_blind_trials_until_its_best_rate_has_one_on_each_side(monkeypatch, tmp_path):
    peaks = dict.fromkeys(PASSES, 1) | {"erm": 3.5, "oe": 0.5, "patt": 0.1}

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
    assert chosen == dict.fromkeys(PASSES, 1) | {"erm": 4, "oe": 0.5, "patt": 0.125, "eat": 0.5}
    assert sorted(plan.factor for plan in trials if plan.method == "erm") == [0.5, 1, 2, 4, 8]
    assert equal_cost.steps_a_second("oe", trials) == 10
