import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from ltood.detectors import registry
from ltood.features.extractor import Extractor
from tests.support import TINY, ltood_in_process

settings.register_profile("ci", deadline=None, derandomize=True, max_examples=30, database=None)
settings.load_profile("ci")


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory):
    """No test sees the developer's credentials or caches, and each keeps to one core."""
    home = tmp_path_factory.mktemp("home")
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("WANDB_", "SLURM_"))]:
            patch.delenv(name)
        for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR", "LTOOD_CACHE", "NETRC"):
            patch.setenv(name, str(home / name))
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
        patch.setenv("OMP_NUM_THREADS", "1")
        yield


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    """A detector that one test registers is unknown to the next."""
    monkeypatch.setattr(registry, "_REGISTRY", dict(registry._REGISTRY))


@pytest.fixture
def no_report(monkeypatch):
    """Drawing takes longer than these tiny trainings."""
    monkeypatch.setattr("ltood.reporting.publish.write_report", lambda *args: None)


@pytest.fixture
def embedded(monkeypatch, tmp_path):
    """The sizes of the batches that are embedded, with an empty feature cache. The checks of a model do not count."""
    monkeypatch.setenv("LTOOD_CACHE", str(tmp_path / "cache"))
    seen, run = [], Extractor._run

    def counting(*args, **options):
        for rows, outputs in run(*args, **options):
            seen.append(len(outputs["features"]))
            yield rows, outputs

    monkeypatch.setattr(Extractor, "_run", counting)
    return seen


@pytest.fixture(scope="session")
def run(isolated, tmp_path_factory):
    """A finished run of the demo, shortened, with W&B as a user without credentials has it. Do not change it."""
    folder = tmp_path_factory.mktemp("runs") / "demo"
    options = ["--trainer.max_epochs", 8, "--every_n_epochs", 4, "--wandb.mode", "auto", "--save_features", "true"]
    assert ltood_in_process("train", *TINY, *options, "--output", folder) == 0
    return folder


@pytest.fixture(scope="session")
def reference_data():
    if "LTOOD_REFERENCE_DATA" not in os.environ:
        pytest.skip("LTOOD_REFERENCE_DATA does not name the folder of real images")
    return Path(os.environ["LTOOD_REFERENCE_DATA"])
