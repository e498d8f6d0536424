"""What only a GPU can show, within a quarter of an hour: the GPU tests, the training speed and the headline recipes.

    python benchmarks/gpu_check.py --cifar100 DATA.yaml [--cifar10 DATA.yaml]
    python benchmarks/gpu_check.py --rehearse

DATA.yaml is a data config whose sets are all on this machine. The last lines printed are rows for docs/results.md.
A step that fails, or that finds no time left, is named in its row and makes the exit status 1.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
GPU_TESTS = [ROOT / "tests/test_gpu.py", f"{ROOT}/tests/detectors/test_registry.py::test_gpu_agrees_with_cpu"]
# `ltood train` refuses a GPU that it cannot use. The tests and the benchmark would go on without it.
REQUIRE_GPU = """
import sys, torch, ltood.runtime.devices
problem = ltood.runtime.devices.gpu_problem()
if problem or not torch.cuda.is_available():
    sys.exit(f"error: {problem or 'no GPU is visible'}. --rehearse tries these steps on the CPU.")
"""


class Step(NamedTuple):
    name: str
    args: list[object]  # of Python
    summary: Callable[[str], str]  # from what it printed


def last_lines(count: int, output: str) -> str:
    return ". ".join(output.strip().splitlines()[-count:])


def figures(folder: Path, output: str) -> str:
    results = json.loads((folder / "results.json").read_text())
    cost = results["cost"]
    parts = [f"Accuracy {results['accuracy']['all']:.2f}"]
    for label in dict.fromkeys([results["default_detector"], "hpm"]):
        if mean := results["detectors"].get(label, {}).get("mean"):
            parts.append(f"`{label}` AUROC {mean['auroc']:.2f}, FPR95 {mean['fpr95']:.1f}")
    parts.append(f"{cost['train_seconds']:.0f} s on {cost['devices']} × {cost['device_name']}, {cost['precision']}")
    if results["les"] is not None:
        parts.append(f"LES {results['les']:.2f}")
    return "; ".join(parts)


def training(output: Path, configs: list[str], *options: object) -> Step:
    args = [*(part for name in configs for part in ("--config", name)), *options]
    folder = output / "-".join(Path(name).name for name in configs)
    command = ["-m", "ltood", "train", *args, "--wandb.mode", "disabled", "--output", folder]
    return Step(f"`ltood train {shlex.join(map(str, args))}`", command, partial(figures, folder))


def steps_of(options: argparse.Namespace) -> list[Step]:
    """The quick ones come first, so that a slow GPU loses the fewest rows."""
    tests: list[object] = ["-m", "pytest", "-q", *GPU_TESTS]
    speed: list[object] = [ROOT / "benchmarks/training.py"]
    if options.rehearse:
        tests += ["-k", "test_the_device"]
        speed += ["--steps", 2, "--rounds", 1, "--batch_size", 8]
        trainings = [training(options.output, ["demo"], "--trainer.accelerator", "cpu", "--trainer.max_epochs", 2)]
    else:
        recipes = [
            (["cifar100_lt_fast"], options.cifar100),
            (["cifar100_lt"], options.cifar100),
            (["cifar10_lt"], options.cifar10),
            (["cifar100_lt", "methods/rotmix"], options.cifar100),
            (["cifar10_lt", "methods/rotmix"], options.cifar10),
        ]
        trainings = [training(options.output, configs, "--config", data) for configs, data in recipes if data]
    return [
        Step("`pytest`, the GPU tests", tests, partial(last_lines, 1)),
        Step("`python benchmarks/training.py`", speed, partial(last_lines, 3)),
        *trainings,
    ]


def outcome(step: Step, log: Path, seconds: float) -> tuple[bool, str]:
    """Whether the step worked, and the text of its row."""
    if seconds <= 0:
        return False, "**Not run:** no time was left; raise `--minutes`"
    command = [sys.executable, *map(str, step.args)]
    with log.open("w") as file:
        try:
            done = subprocess.run(
                command, stdout=file, stderr=file, timeout=seconds, env=os.environ | {"HF_HUB_OFFLINE": "1"}
            )
        except subprocess.TimeoutExpired:
            return False, "**Stopped** at the time limit; raise `--minutes`"
    if done.returncode:
        return False, f"**Failed** with status {done.returncode}; see `{log}`"
    return True, step.summary(log.read_text())


def run(steps: list[Step], output: Path, minutes: float) -> int:
    deadline = time.monotonic() + 60 * minutes
    rows = ["| Command | Result |", "|---|---|"]
    status = 0
    for number, step in enumerate(steps, 1):
        log = output / f"step{number}.log"
        print(f"{number} of {len(steps)}: {step.name}, logged in {log}", file=sys.stderr)
        has_worked, text = outcome(step, log, deadline - time.monotonic())
        rows.append(f"| {step.name} | {text} |")
        if not has_worked:
            status = 1
    print("\n".join(rows))
    return status


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cifar100", type=Path, help="the data config of CIFAR-100-LT")
    parser.add_argument("--cifar10", type=Path, help="the data config of CIFAR-10-LT")
    parser.add_argument("--rehearse", action="store_true", help="tiny steps and the demo; needs no GPU and no data")
    parser.add_argument("--minutes", type=float, default=15, help="the time limit for all steps together (15)")
    parser.add_argument("--output", type=Path, default=Path(time.strftime("runs/gpu-check-%Y%m%d-%H%M%S")))
    options = parser.parse_args()
    configs = [file for file in (options.cifar100, options.cifar10) if file]
    if not (configs or options.rehearse):
        parser.error("name the data: make gpu-check CIFAR100=DATA.yaml, or --cifar100 DATA.yaml")
    if missing := [str(file) for file in configs if not file.is_file()]:
        parser.error(f"no such file: {', '.join(missing)}")
    if not options.rehearse and subprocess.run([sys.executable, "-c", REQUIRE_GPU]).returncode:
        return 2
    options.output.mkdir(parents=True, exist_ok=True)
    return run(steps_of(options), options.output, options.minutes)


if __name__ == "__main__":
    sys.exit(main())
