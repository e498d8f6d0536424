"""Is complex training worth it? Every method gets the same network, the same seconds and the same tuning.

    python benchmarks/equal_cost.py DATA.yaml --seconds 240 780 --seeds 3 --parallel 2 --output runs/equal_cost

DATA.yaml is a data config with `val`, `ood_val` and `aux`. Short trials choose each method's learning rates without
any test image, and time its steps. It is then trained for as many steps as fit in each budget.
Keep the machine quiet. Repeat the command to finish what is left.
"""

import argparse
import sys
from pathlib import Path
from typing import Any, NamedTuple

import yaml

import ltood
from ltood.api.config.files import resolve_configs
from ltood.api.studies.grid import Job
from ltood.api.studies.runner import run_jobs
from ltood.api.studies.slots import share_machine
from ltood.detectors import PAPER_SIX
from ltood.errors import InputError, require
from ltood.methods.engine.optimizers import OptimizerConfig
from ltood.run.folder import RunFolder

# How many images go through the network for each labelled one: its views, outliers and pasted images.
PASSES = {"pc_erm": 1, "erm": 1, "rotmix": 1, "oe": 3, "pascl": 3, "eat": 5.7, "cocl": 3, "adaptod": 1, "patt": 5}
USUAL = tuple(PASSES)
PASSES |= {"pascl_no_oe": 2, "patt_no_oe": 3}
SMOOTHED = ("pc_erm", "erm", "rotmix")  # the methods that could have label smoothing
WITHOUT_OUTLIERS = (*SMOOTHED, "pascl_no_oe", "patt_no_oe")
MOST_TRIALS = 8


class Plan(NamedTuple):
    """One run. `factor` multiplies the recipe's learning rates."""

    method: str
    factor: float
    steps: int
    seed: int = 0

    @property
    def name(self) -> str:
        return f"{self.method}-lr{self.factor:g}-steps{self.steps}-seed{self.seed}"


def read(name: str) -> dict[str, Any]:
    """A config file, or a shipped config."""
    _, file = resolve_configs(["--config", name])
    return yaml.safe_load(Path(file).read_text(encoding="utf-8-sig"))


def without_images(recipe: dict[str, Any]) -> dict[str, Any]:
    """Of a recipe's `data` only the batch size stays, or its sets and its imbalance would mix with the user's."""
    batch_size = (recipe.get("data") or {}).get("batch_size")
    require(batch_size and recipe.get("model"), "--recipe must have a `model` section, and data.batch_size")
    return recipe | {"data": {"batch_size": batch_size}}


def check_data(name: str, methods: list[str]) -> None:
    data = read(name).get("data") or {}
    needed = ["val", "ood_val", *(["aux"] if set(methods) - set(WITHOUT_OUTLIERS) else [])]
    missing = [f"data.{key}" for key in needed if not data.get(key)]
    require(not missing, f"{name} lacks {' and '.join(missing)}, which the study needs")
    require("batch_size" not in data, f"{name} sets data.batch_size, which belongs in --recipe")


def overlay(plan: Plan, recipe: dict[str, Any]) -> dict[str, Any]:
    """The method's loss and stages, with the recipe's optimiser and augmentation.

    A step passes about as many images through the network in every method, so that a rate means the same in all.
    Label smoothing is off, as only PC-ERM has it.
    """
    published = read(f"methods/{plan.method}")["model"]
    shared = ("augment", "zero_init")
    arguments = {key: value for key, value in published.get("init_args", {}).items() if key not in shared}
    optimizer = recipe["model"].get("init_args", recipe["model"]).get("optimizer", {})
    peak = OptimizerConfig(**optimizer)
    arguments["optimizer"] = optimizer | {"lr": plan.factor * peak.lr, "rest_lr": plan.factor * peak.rest_lr}
    if plan.method in SMOOTHED:
        arguments["label_smoothing"] = 0
    return {
        "model": {"class_path": published["class_path"], "init_args": arguments},
        "data": {"batch_size": round(recipe["data"]["batch_size"] / PASSES[plan.method])},
        "trainer": {"max_epochs": -1, "max_steps": plan.steps},
        "seed_everything": plan.seed,
    }


def train(plans: list[Plan], folder: Path, options: argparse.Namespace, *extra: str) -> dict[Plan, Any]:
    """Run the plans as `ltood compare` would, and give their results. One that fails, as by diverging, has none."""
    recipe = without_images(read(options.recipe))
    recipe_file = folder / "configs" / "recipe.yaml"
    recipe_file.parent.mkdir(parents=True, exist_ok=True)
    recipe_file.write_text(yaml.safe_dump(recipe))
    jobs = {}
    for plan in plans:
        file = recipe_file.with_name(f"{plan.name}.yaml")
        file.write_text(yaml.safe_dump(overlay(plan, recipe)))
        configs = resolve_configs([f"--config={name}" for name in (recipe_file, options.data, file)])
        arguments = (*configs, *extra, "--wandb.mode=disabled", f"--output={folder / plan.name}")
        jobs[plan] = Job(folder / plan.name, arguments)
    queue = list(jobs.values())
    failed = run_jobs(queue, share_machine(queue, options.parallel), folder / "logs")
    return {plan: RunFolder(job.folder).results for plan, job in jobs.items() if job not in failed}


def merit(results: dict[str, Any]) -> float:
    """The accuracy on `val`, plus the best AUROC of `val` against `ood_val` among the paper's six scores."""
    estimates = [record["estimate"] for name, record in results["detectors"].items() if name in PAPER_SIX]
    require(estimates, f"The trials need one of these detectors: {', '.join(PAPER_SIX)}")
    return results["accuracy"]["all"] + max(estimate["auroc"] for estimate in estimates)


def best_trial(method: str, trials: dict[Plan, Any]) -> Plan:
    own = [plan for plan in trials if plan.method == method]
    require(own, f"Every trial of {method} failed, for the reasons above")
    return max(own, key=lambda plan: merit(trials[plan]))


def run_trials(options: argparse.Namespace) -> dict[Plan, Any]:
    """Try half and all of the recipe's rates, and go on by factors of 2 until each best lies between worse ones."""
    folder = options.output / "trials"
    blind = ["--data.test=null", "--data.ood=null", "--save_features=false"]
    wanted = [Plan(method, factor, options.trial_steps) for method in options.methods for factor in (0.5, 1)]
    tried: set[Plan] = set()
    trials: dict[Plan, Any] = {}
    while wanted:
        require(
            len(tried) < MOST_TRIALS * len(options.methods), "The best rates are far from the recipe's; change those"
        )
        trials |= train(wanted, folder, options, *blind)
        tried.update(wanted)
        leaders = [best_trial(method, trials) for method in options.methods]
        neighbours = (plan._replace(factor=plan.factor * step) for plan in leaders for step in (0.5, 2))
        wanted = [plan for plan in neighbours if plan not in tried]
    return trials


def steps_a_second(method: str, trials: dict[Plan, Any]) -> float:
    """From the quickest trial, which other work has disturbed the least."""
    return max(plan.steps / found["cost"]["train_seconds"] for plan, found in trials.items() if plan.method == method)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="the data config")
    parser.add_argument("--recipe", default="cifar100_lt_cpu_pc_erm", help="network and optimiser (%(default)s)")
    parser.add_argument("--methods", nargs="+", choices=PASSES, default=USUAL, help="(all but the _no_oe forms)")
    parser.add_argument("--seconds", nargs="+", type=float, default=[240, 780], help="the budgets (240 780)")
    parser.add_argument("--seeds", type=int, default=3, help="at the least budget; the others get one (%(default)s)")
    parser.add_argument("--trial_steps", type=int, default=200, help="a GPU needs more to time (%(default)s)")
    parser.add_argument("--parallel", type=int, help="as in `ltood compare`")
    parser.add_argument("--output", type=Path, required=True)
    options = parser.parse_args()

    check_data(options.data, options.methods)
    trials = run_trials(options)
    plans = [
        best_trial(method, trials)._replace(steps=max(round(seconds * steps_a_second(method, trials)), 2), seed=seed)
        for seconds in sorted(options.seconds)
        for seed in range(options.seeds if seconds == min(options.seconds) else 1)
        for method in options.methods
    ]
    study = options.output / "study"
    finished = train(plans, study, options)
    ltood.report([study / plan.name for plan in finished], output=options.output / "report.html")
    print("\nEach trial's val accuracy plus its AUROC on ood_val, by the factor on the learning rates:")
    for method in options.methods:
        own = sorted(plan for plan in trials if plan.method == method)
        print(f"{method:8}", "   ".join(f"{plan.factor:4g}: {merit(trials[plan]):5.1f}" for plan in own))
    return 0 if len(finished) == len(plans) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except InputError as error:
        sys.exit(f"error: {error}")
