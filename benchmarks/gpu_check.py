"""What only a GPU can show, as one command that works for nine minutes at a time and goes on when it is repeated.

    python benchmarks/gpu_check.py --cifar100 DATA.yaml [--cifar10 DATA.yaml] [--tiny100 DATA.yaml] [--jpegs FOLDER]
    python benchmarks/gpu_check.py --rehearse

DATA.yaml is a data config whose sets are all on this machine. The last lines printed are rows for docs/results.md.
A finished step is not run again, and a training that was stopped resumes. The exit status is 1 until all have worked.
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

from ltood import files
from ltood.errors import AlreadyFinishedError

ROOT = Path(__file__).resolve().parents[1]
GPU_TESTS = [ROOT / "tests/test_gpu.py", f"{ROOT}/tests/detectors/test_registry.py::test_gpu_agrees_with_cpu"]
BASELINES = ("pascl", "eat", "cocl", "adaptod", "patt")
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


def training(output: Path, configs: list[object], *options: object) -> Step:
    args = [*(part for name in configs for part in ("--config", name)), *options]
    folder = output / "-".join(Path(str(name)).stem for name in configs)
    quiet = ["--wandb.mode", "disabled", "--checkpoint_seconds", 20]
    command = ["-m", "ltood", "train", *args, *quiet, "--output", folder]
    return Step(f"`ltood train {shlex.join(map(str, args))}`", command, partial(figures, folder))


def benchmark(name: str, lines: int, *options: object) -> Step:
    return Step(f"`python benchmarks/{name}`", [ROOT / "benchmarks" / name, *options], partial(last_lines, lines))


def steps_of(options: argparse.Namespace) -> list[Step]:
    """Return the steps for which there is data, the most needed first."""
    tests = Step("`pytest`, the GPU tests", ["-m", "pytest", "-q", *GPU_TESTS], partial(last_lines, 1))
    if options.rehearse:
        return [
            tests._replace(args=[*tests.args, "-k", "test_the_device"]),
            benchmark("training.py", 3, "--steps", 2, "--rounds", 1, "--batch_size", 8),
            training(options.output, ["demo"], "--trainer.accelerator", "cpu", "--trainer.max_epochs", 2),
        ]

    def trainings(recipe: str, data: Path | None, *methods: str) -> list[Step]:
        overlays = [[f"methods/{method}"] for method in methods] or [[]]
        return [training(options.output, [recipe, *overlay, data]) for overlay in overlays if data]

    return [
        tests,
        *trainings("cifar100_lt", options.cifar100),
        *trainings("cifar100_lt", options.cifar100, *BASELINES, *(f"{name}_no_oe" for name in BASELINES)),
        *trainings("imagenet100_lt_64", options.tiny100, "pc_erm", "rotmix", "pascl_no_oe", "patt_no_oe"),
        *([benchmark("large_images.py", 5, options.jpegs)] if options.jpegs else []),
        benchmark("training.py", 3),
        *trainings("cifar100_lt_fast", options.cifar100),
        *trainings("cifar100_lt", options.cifar100, "rotmix"),
        *trainings("cifar10_lt", options.cifar10, "pc_erm", "rotmix"),
        *trainings("cifar100_lt", options.cifar100, "ldam_drw", "mislas", "glmc", "bcl"),
    ]


def outcome(step: Step, log: Path, seconds: float) -> tuple[bool, str]:
    """Whether the step worked, and the text of its row."""
    if seconds <= 0:
        return False, "**Not run:** no time was left; repeat the command"
    command = [sys.executable, *map(str, step.args)]
    with log.open("w") as file:
        try:
            done = subprocess.run(
                command, stdout=file, stderr=file, timeout=seconds, env=os.environ | {"HF_HUB_OFFLINE": "1"}
            )
        except subprocess.TimeoutExpired:
            return False, "**Stopped** at the time limit; repeat the command"
    if done.returncode not in (0, AlreadyFinishedError.status if "train" in step.args else 0):
        return False, f"**Failed** with status {done.returncode}; see `{log}`"
    return True, step.summary(log.read_text())


def run(steps: list[Step], output: Path, minutes: float) -> int:
    deadline = time.monotonic() + 60 * minutes
    rows = ["| Command | Result |", "|---|---|"]
    record = output / "finished.json"
    finished = json.loads(record.read_text()) if record.exists() else {}
    for number, step in enumerate(steps, 1):
        text = finished.get(step.name)
        if text is None:
            log = output / f"step{number}.log"
            print(f"{number} of {len(steps)}: {step.name}, logged in {log}", file=sys.stderr)
            has_worked, text = outcome(step, log, deadline - time.monotonic())
            if has_worked:
                finished[step.name] = text
                files.write(record, json.dumps(finished, indent=1))
        rows.append(f"| {step.name} | {text} |")
    print("\n".join(rows))
    return 0 if all(step.name in finished for step in steps) else 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cifar100", type=Path, help="the data config of CIFAR-100-LT")
    parser.add_argument("--cifar10", type=Path, help="the data config of CIFAR-10-LT")
    parser.add_argument("--tiny100", type=Path, help="the data config of ImageNet-100-LT at 64 pixels")
    parser.add_argument("--jpegs", type=Path, help="a folder of full-size JPEGs, for the speed at 224 pixels")
    parser.add_argument("--rehearse", action="store_true", help="tiny steps and the demo; needs no GPU and no data")
    parser.add_argument("--minutes", type=float, default=9, help="the time limit of one call (9)")
    parser.add_argument("--output", type=Path, default=Path("runs/gpu-check"))
    options = parser.parse_args()
    configs = [file for file in (options.cifar100, options.cifar10, options.tiny100) if file]
    if not (configs or options.rehearse):
        parser.error("name the data: make gpu-check CIFAR100=DATA.yaml, or --cifar100 DATA.yaml")
    if missing := [str(file) for file in configs if not file.is_file()]:
        parser.error(f"no such file: {', '.join(missing)}")
    if not options.rehearse and subprocess.run([sys.executable, "-c", REQUIRE_GPU]).returncode:
        return 2
    options.output /= "rehearsal" if options.rehearse else ""
    options.output.mkdir(parents=True, exist_ok=True)
    return run(steps_of(options), options.output, options.minutes)


if __name__ == "__main__":
    sys.exit(main())
