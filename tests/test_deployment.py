"""The wheel, the lock, CI, Docker and the cluster examples, as far as they go with no engine or scheduler."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import tomllib
import zipfile
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ltood.api.config.files import shipped
from ltood.api.config.parser import RunConfig
from tests.support import QUICK, ROOT, python

DOCKERFILE = ROOT / "docker/Dockerfile"


def test_a_wheel_of_what_the_image_copies_trains_in_any_folder(tmp_path):
    source = tmp_path / "source"
    source.mkdir()
    for name in [
        name for line in re.findall(r"^COPY (.*) \S+$", DOCKERFILE.read_text(), re.M) for name in line.split()
    ]:
        assert f"!{name}\n" in (ROOT / ".dockerignore").read_text()
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / Path(name).name)
    status, output = python("-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", tmp_path, source)
    assert status == 0, output
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {f"ltood/configs/{name}.yaml" for name in shipped()} <= set(wheel.namelist())
        typing = {f"ltood/{file.name}" for file in (ROOT / "ltood").glob("*.pyi")} | {"ltood/py.typed"}
        assert typing <= set(wheel.namelist())
        wheel.extractall(tmp_path / "site")
    code = "import ltood.cli as c; print(c.__file__); c.main()"
    env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    status, output = python("-c", code, "train", "--config", "demo", *QUICK, "--output", "out", cwd=tmp_path, env=env)
    assert status == 0 and str(tmp_path / "site") in output and (tmp_path / "out/report.html").exists(), output


def pins(name):
    return dict(re.findall(r"^(\S+)==(\S+)$", (ROOT / name).read_text(), re.M))


def test_the_lock_and_the_image_pin_every_requirement_within_its_range_and_agree():
    """If this fails, run `make lock`."""
    runtime = re.findall(r"^[^#\s]+", (ROOT / "requirements.txt").read_text(), re.M)
    tools = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["dev"]
    image, lock = pins("docker/constraints.txt"), pins("requirements.lock")
    for lines, pinned in ((runtime, image), (tools, lock)):
        for requirement in map(Requirement, lines):
            assert pinned[canonicalize_name(requirement.name)] in requirement.specifier
    assert image.items() <= lock.items()


@pytest.mark.parametrize("shared", [True, False])
def test_ci_installs_what_is_missing_and_finds_the_reference_data(shared, tmp_path):
    """On a machine with nothing but a shell, whose programs only say how they were called."""
    (tools := tmp_path / "bin").mkdir()
    for name in ("bash", "dirname", "env"):
        (tools / name).symlink_to(shutil.which(name))
    for name, body in {
        "sudo": 'echo sudo; "$@"',
        "apt-get": 'echo "$@"',
        "make": 'echo "$1 $LTOOD_REFERENCE_DATA"',
    }.items():
        (tools / name).write_text(f"#!/bin/sh\n{body}\n")
        (tools / name).chmod(0o755)
    shutil.copytree(ROOT / ".ci", tmp_path / "clone/.ci")
    if shared:
        (tmp_path / "shared/data").mkdir(parents=True)
    lines = subprocess.check_output([tmp_path / "clone/.ci/run"], env={"PATH": str(tools)}, text=True).splitlines()
    assert ("sudo" in lines) == (os.geteuid() != 0)
    assert {"install", "chromium", "texlive-latex-recommended"} <= set(lines[-5].split())
    assert lines[-4:] == [
        f"{target} {tmp_path / 'shared/data' if shared else ''}" for target in ("lint", "docs", "test", "test-slow")
    ]


def test_hadolint():
    if not (hadolint := shutil.which("hadolint", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")):
        pytest.skip("no hadolint")
    assert subprocess.run([hadolint, DOCKERFILE], check=False).returncode == 0


def test_the_compose_file_passes_the_key_at_run_time_only():
    for service in yaml.safe_load((ROOT / "docker/compose.yaml").read_text())["services"].values():
        assert (ROOT / "docker" / service["build"]["context"] / service["build"]["dockerfile"]).exists()
        assert "WANDB_API_KEY" in service["environment"] and "WANDB" not in json.dumps(service["build"])
    assert "WANDB" not in DOCKERFILE.read_text()
    if not shutil.which("docker-compose"):
        pytest.skip("no docker-compose")
    assert (
        subprocess.run(["docker-compose", "-f", ROOT / "docker/compose.yaml", "config", "-q"], check=False).returncode
        == 0
    )


def test_the_sbatch_script_requeues_on_its_signal(tmp_path):
    for name, tail in (("srun", "exec sleep 20"), ("scontrol", "")):
        (tmp_path / name).write_text(
            f'#!/bin/sh\necho "$@" > {tmp_path}/t && mv {tmp_path}/t {tmp_path}/{name}.log\n{tail}\n'
        )
        (tmp_path / name).chmod(0o755)
    slurm = {"SLURM_JOB_ID": "77", "SLURM_JOB_NUM_NODES": "2", "SLURM_NTASKS_PER_NODE": "4", "SLURM_CPUS_PER_TASK": "8"}
    env = slurm | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    job = subprocess.Popen(
        ["bash", ROOT / "examples/train.sbatch", "--config", "demo"], env=env, start_new_session=True
    )
    while not (tmp_path / "srun.log").exists() and job.poll() is None:
        time.sleep(0.01)
    job.send_signal(signal.SIGUSR1)
    job.wait(10)
    os.killpg(job.pid, signal.SIGKILL)
    assert (tmp_path / "scontrol.log").read_text() == "requeue 77\n"
    trainer = RunConfig((tmp_path / "srun.log").read_text().partition("ltood train")[2].split()).config["trainer"]
    assert (trainer["num_nodes"], int(trainer["devices"])) == (2, 4)
