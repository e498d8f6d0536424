"""Two processes on the CPU, over gloo."""

import os
import shutil
import signal
import socket
import subprocess
import sys

import pytest

import ltood
from benchmarks import ranks
from ltood.runtime import processes
from tests.support import ROOT, TINY, ltood_in_process, numbers, python, results, started

pytestmark = pytest.mark.skipif((os.cpu_count() or 1) < 2, reason="needs two cores")


def assert_one_process_agrees(run, folder):
    assert ltood_in_process("evaluate", "--checkpoint", run, "--wandb.mode", "disabled", "--output", folder) == 0
    assert numbers(folder) == numbers(run) and results(folder)["les"] == results(run)["les"]


def test_ddp_counts_each_image_once_and_evaluates_the_model_that_it_saves(tmp_path, no_report):
    args = ["--config", "methods/pascl", "--trainer.max_epochs", 2, "--data.batch_size", 8, "--trainer.devices", 2]
    args += [
        "--data.ood",
        "{odd: {path: 'digits:ood', limit: 301}, one: {path: photos, limit: 1}}",
        "--every_n_epochs",
        1,
    ]
    status, output = python("train.py", *TINY, *args, "--output", tmp_path / "two")
    assert status == 0, output
    found = results(tmp_path / "two")
    assert found["cost"]["devices"] == 2 and output.count("Report:") == 1
    assert output.count("Expect 2 devices to be slower than one") == 1
    assert "strides" not in output and "before the ``update``" not in output
    assert found["data"]["sizes"] == found["data"]["sizes"] | {
        "train": 290,
        "test": 354,
        "val": 210,
        "ood_odd": 301,
        "ood_one": 1,
    }
    assert_one_process_agrees(tmp_path / "two", tmp_path / "one")


def test_two_processes_share_the_checks_and_the_cache_of_large_images(tmp_path):
    first, second = ranks.measure(2, tmp_path, images=24, epochs=3)
    assert first["opens in the checks"] >= 24 and second["opens in the checks"] == 0
    assert first["opens in training"] + second["opens in training"] == 24  # each once, by whichever met it first
    assert "Expect 2 devices" not in (tmp_path / "0.log").read_text()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def test_two_nodes_under_torchrun(tmp_path, no_report):
    launch = ["-m", "torch.distributed.run", "--nnodes", 2, "--master_addr", "127.0.0.1", "--master_port", free_port()]
    train = ["train.py", *TINY, "--model", "PATT", "--trainer.num_nodes", 2, "--output", tmp_path / "two"]
    with started(*launch, "--node_rank", 1, *train) as second:
        status, output = python(*launch, "--node_rank", 0, *train)
        assert status == 0, output
        assert "Report:" not in second.communicate(timeout=60)[0] and second.returncode == 0
    assert results(tmp_path / "two")["cost"]["devices"] == 2
    assert_one_process_agrees(tmp_path / "two", tmp_path / "one")


def test_under_slurm_a_rank_that_fails_ends_the_job(tmp_path):
    slurm = {"SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "2", "SLURM_NODEID": "0", "SLURM_JOB_NAME": "ltood"}
    slurm |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "SLURM_NODELIST": "127.0.0.1"}
    envs = [os.environ | slurm | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in "01"]
    args = [*TINY, "--trainer.devices", 2, "--output", tmp_path]
    failing = (
        "import ltood.cli, ltood.methods as m; m.PCERM.on_train_epoch_end = lambda s: 1 / 0; ltood.cli.main('train')"
    )
    with started("-c", failing, *args, env=envs[1]) as second:
        status, output = python("train.py", *args, env=envs[0])
        assert "ZeroDivisionError" in second.communicate(timeout=60)[0] and second.returncode == 1
    assert status != 0 and "another process of this job has stopped" in output
    assert not (tmp_path / "results.json").exists()


@pytest.mark.skipif(not shutil.which("pgrep"), reason="no pgrep")
@pytest.mark.slow
def test_a_rank_leaves_if_the_first_was_killed_while_it_was_starting(tmp_path):
    with started(
        "train.py", *TINY, "--trainer.accelerator", "cpu", "--trainer.devices", 2, "--output", tmp_path
    ) as job:
        while subprocess.run(["pgrep", "-P", str(job.pid), "-f", "train.py"], capture_output=True).returncode:
            assert job.poll() is None, job.stdout.read()
        job.kill()
        job.communicate(timeout=90)  # the pipe stays open as long as any rank lives
    assert not (tmp_path / "model.ckpt").exists()


def with_a_second_process_that(change, command, *args, folder):
    """Run `ltood COMMAND` on two processes, the second of which first runs the code `change`."""
    script = folder / "job.py"
    script.write_text(
        "import os, ltood.cli, ltood.api.job.base as lifecycle, ltood.methods as methods\n"
        f"if os.environ.get('LOCAL_RANK') == '1':\n    {change}\nltood.cli.main()\n"
    )
    devices = ["--trainer.accelerator", "cpu", "--trainer.devices", 2, "--wandb.mode", "disabled"]
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    return python(script, command, *args, *devices, "--output", folder / "run", env=env)


KILL = "os.kill(os.getpid(), 9)"


@pytest.mark.parametrize("command", ["train", "evaluate"])
@pytest.mark.slow
def test_a_rank_that_is_killed_at_work_is_named(command, run, tmp_path):
    """It must have connected before its checks end, or on a large data set the first would have timed out."""
    change = f"methods.PCERM.on_train_epoch_end = lifecycle.finish_model = lambda *a, **k: {KILL}; "
    change += "lifecycle.Job.begin = lambda *a: print('processes:', lifecycle.processes.rank_and_size(), flush=True)"
    args = TINY if command == "train" else ["--checkpoint", run]
    status, output = with_a_second_process_that(change, command, *args, folder=tmp_path)
    # The first process notices at its next collective, unless Lightning's watch, every five seconds, is quicker.
    assert status != 0 and ("was killed by SIGKILL" in output or "terminated with code -9" in output), output
    assert "processes: (1, 2)" in output
    assert "Traceback" not in output and not (tmp_path / "run/results.json").exists()


@pytest.mark.parametrize("command", ["train", "evaluate"])
@pytest.mark.slow
def test_a_rank_that_is_killed_where_no_collective_fails_is_named(command, run, tmp_path):
    """NCCL's collectives only wait, as the first meeting does here."""
    args = TINY if command == "train" else ["--checkpoint", run]
    status, output = with_a_second_process_that(KILL, command, *args, folder=tmp_path)
    assert status == -signal.SIGKILL and "terminated with code -9" in output, output


@pytest.mark.parametrize(
    ("own_name", "addresses", "expected"),
    [
        ("127.0.0.1", ["127.0.0.1", "192.0.2.2"], "eth1"),  # the first node, whose own name is the job's address
        (None, ["192.0.2.1", "192.0.2.2"], "eth1"),  # a name that does not resolve
        ("192.0.2.1", ["192.0.2.1", "192.0.2.2"], None),
        ("127.0.0.1", ["127.0.0.1", None], None),  # one node
    ],
)
def test_gloo_is_given_an_interface_only_where_its_own_is_out_of_reach(own_name, addresses, expected, monkeypatch):
    routes = {socket.gethostname(): own_name, "192.0.2.1": "192.0.2.1", "192.0.2.2": "192.0.2.1"}
    monkeypatch.setattr(processes, "_address_towards", routes.get)
    monkeypatch.setattr(processes, "_interface_with", {"192.0.2.1": "eth1"}.get)
    assert processes.gloo_interface(addresses) == expected


@pytest.mark.skipif(sys.platform != "linux", reason="it asks Linux")
def test_a_route_leads_to_its_interface():
    assert processes._interface_with(processes._address_towards("127.0.0.1")) == "lo"


def test_a_launcher_and_a_config_that_disagree_are_refused(tmp_path, monkeypatch, capsys):
    for name, value in {"SLURM_NTASKS": "4", "SLURM_NTASKS_PER_NODE": "4", "SLURM_PROCID": "0"}.items():
        monkeypatch.setenv(name, value)
    assert ltood_in_process("train", *TINY, "--output", tmp_path) == 2
    assert "The launcher started 4 processes" in capsys.readouterr().err


@pytest.mark.parametrize(("launcher", "workers"), [({}, 16), ({"LOCAL_RANK": "3"}, 4)])
def test_the_devices_of_one_slurm_task_share_its_cores(launcher, workers, monkeypatch):
    monkeypatch.setattr("ltood.data.module.CORES", 32)
    for name, value in {"SLURM_CPUS_PER_TASK": "32", **launcher}.items():
        monkeypatch.setenv(name, value)
    assert ltood.LongTailData().workers_for(8) == workers


def test_a_batch_script_that_lacks_srun_is_refused(tmp_path, monkeypatch, capsys):
    slurm = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "2", "SLURM_PROCID": "0"}
    for name, value in slurm.items():
        monkeypatch.setenv(name, value)
    assert ltood_in_process("train", *TINY, "--trainer.devices", 2, "--output", tmp_path) == 2
    assert "not started by srun" in capsys.readouterr().err


def test_two_processes_evaluate_a_checkpoint_as_one_does_even_inside_one_slurm_task(run, tmp_path):
    devices = ["--trainer.accelerator", "cpu", "--trainer.devices", 2, "--wandb.mode", "disabled"]
    one_task = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "1", "SLURM_PROCID": "0", "RANK": "0"}  # RANK as Kubeflow sets it
    status, output = python(
        "evaluate.py", "--checkpoint", run, *devices, "--output", tmp_path, env=os.environ | one_task
    )
    assert status == 0 and output.count("Report:") == 1, output
    assert numbers(tmp_path) == numbers(run)


def test_two_process_gradients_equal_the_one_process_gradient_of_the_global_batch():
    status, output = python(ROOT / "tests/cli/gradients.py", env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert status == 0 and output.count("equal") == 6 and output.count("differs") == 1, output
