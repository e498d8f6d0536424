"""Each is refused with a short message that names the cause, before any training."""

import re

import pytest
import yaml
from PIL import Image

import ltood
from ltood.api.config.files import shipped
from ltood.api.config.parser import RunConfig
from tests.support import QUICK, TINY, class_folders, ltood_in_process, python


@pytest.fixture
def folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, part in enumerate(("train", "test", "ood")):
        class_folders(tmp_path / part, {"a": 20, "b": 14}, 100 * seed)
    (tmp_path / "empty").mkdir()
    (tmp_path / "cut").mkdir()
    (tmp_path / "cut/x.png").write_bytes((tmp_path / "ood/a/0.png").read_bytes()[:-99])
    (tmp_path / "absent.txt").write_text("test/a/0.png 0\ntest/a/77.png 0\n")
    (tmp_path / "labels.txt").write_text("test/a/0.png 0\ntest/a/1.png 2\n")
    (tmp_path / "typo.yaml").write_text("data:\n  batchsize: 3\n")
    (tmp_path / "deep.yaml").write_text("model:\n  optimizer: {weight_decy: 3}\n")
    (tmp_path / "twice.yaml").write_text("data:\n  ood: {a: ood}\ndata:\n  batch_size: 4\n")
    (tmp_path / "own").mkdir()
    (tmp_path / "own/config.yaml").write_text("model: {tau: 1}\ntrainer: {max_epochs: 3}\n")
    (tmp_path / "broken.yaml").write_text("data: [\n")
    return [*TINY, "--data.train", "train", "--data.test", "test", "--data.val", "null", "--data.imbalance", "null"]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--data.train", "nowhere/"], "data.train: nowhere does not exist"),
        (["--data.train", "cifra10"], "Did you mean 'cifar10'"),
        (["--data.ood", "{a: empty}"], "data.ood.a: empty holds no images"),
        (["--data.val", "test"], "data.val: 34 of its 34 images are copies of images in data.test"),
        (["--data.ood", "{a: ood}", "--data.ood_val", "{b: ood}"], "data.ood_val.b: 34 of its 34 images are copies"),
        (["--model", "OE", "--data.ood", "{a: ood}", "--data.aux", "ood"], "data.aux: 34 of its 34 images are copies"),
        (["--model", "PCRM"], "Did you mean 'PCERM'"),
        (["--model", "ltood.methods.PASCAL"], "Did you mean 'PASCL'"),
        (["--trainer.callbacks+=EarlyStoping"], "Did you mean 'EarlyStopping'"),
        (["--trainer.max_epochs", "many"], "trainer.max_epochs: many is not valid"),
        (["--trainer.precision", "bf16-true"], "Use bf16-mixed"),
        (["--trainer.precision", "16-mixed"], "needs a GPU"),
        (["--trainer.strategy", "ddp_spawn", "--trainer.devices", 2], "ddp_spawn is not supported"),
        (["--trainer.overfit_batches", 2], "overfit_batches is not supported"),
        (["--trainer.sync_batchnorm", "true", "--trainer.devices", 2], "needs GPUs"),
        (["--trainer.accumulate_grad_batches", 0], "must be at least 1"),
        (["--trainer.callbacks+=BatchSizeFinder"], "changes the steps of a training"),
        (["--plugin", "absent.py"], "absent.py does not exist"),
        (["--data.ood", "{a: cut}"], "x.png: the image is cut off"),
        (["--data.ood", "{a: {path: ood, grop: near}}"], "Did you mean 'group'"),
        (["--data.test", "absent.txt"], "absent.txt: 1 of 2 listed files are not in"),
        (["--data.test", "labels.txt"], "has the label 2, but there are 2 classes"),
        (["--data.batch_size", 35], "has only 34 images"),
        (["--detectors", "[hpm, enrgy]"], "Did you mean 'energy'"),
        (["--model.backbone", "resnet81"], "Did you mean 'resnet"),
        (["--data.batch", 4], "Did you mean 'data.batch_size'"),
        (["--trainer.max_epoch", 4], "Did you mean 'trainer.max_epochs'"),
        (["--model.backbon", "x"], "Did you mean 'backbone'"),
        (["--config", "typo.yaml"], "batch_size'"),
        (["--config", "deep.yaml"], "weight_decay'"),
        (["--config", "twice.yaml"], "twice.yaml, line 3: 'data' is given twice"),
        (["--config", "broken.yaml"], "broken.yaml is not YAML"),
        (["--config", "cifar100lt"], "Did you mean 'cifar100_lt'"),
        (["--model.optimizer.lr", -1], "optimizer.lr is positive"),
        (["--model.image_size", 99999], "must be 8 to 1024"),
        (["--trainer.devices", 4096], "trainer.devices is 4096"),
        (["--trainer.accelerator", "cuda"], "trainer: "),
        (["--config", "methods/oe", "--data.batch_size", 4, "--data.aux", "null"], "oe trains on auxiliary outliers"),
        (["--model.cuda_graph", "true"], "needs training on a GPU"),
        (["--every_n_epochs", 1], "data.val, which is not set"),
        (["--keep", 99], "They support a keep of at most 94.44"),
        (["--output", "own"], "own/config.yaml was not written by ltood"),
        (["--tune", "true"], "never uses the test sets"),
        (["--output", "absent.txt/run"], "Cannot write to the output folder"),
    ],
)
def test_refused_before_training_and_by_doctor(folders, tmp_path, capsys, args, message):
    assert ltood_in_process("train", *folders, "--output", "run", *args) == 2
    error = capsys.readouterr().err
    assert message in error and len(error) < 600 and "Union" not in error and "Training" not in error
    assert not (tmp_path / "run/config.yaml").exists()  # or the mended command would count as a changed one
    assert ltood_in_process("doctor", *folders, "--output", "run", *args) in (1, 2)
    assert message in "".join(capsys.readouterr())


def test_a_nan_loss_stops_the_run_with_no_results(tmp_path, capsys):
    diverging = ["--model.optimizer.name", "sgd", "--model.optimizer.lr", 1e20, "--checkpoint_seconds", 0]
    assert ltood_in_process("train", *TINY, *diverging, "--output", tmp_path) == 2
    out, err = capsys.readouterr()
    assert "became NaN" in err and "AUROC" not in out
    assert not (tmp_path / "results.json").exists() and not (tmp_path / "model.ckpt").exists()


def test_doctor_shows_the_classes_and_finds_shared_images(folders, tmp_path, capsys):
    args = [*folders, "--data.ood", "{x: ood}"]
    assert ltood_in_process("doctor", *args) == 0
    assert f"20 {'#' * 40}" in capsys.readouterr().out
    Image.open("train/b/3.png").save("ood/copy.bmp")
    assert ltood_in_process("doctor", *args, "--trainer.devices", 4096) == 1
    out = capsys.readouterr().out
    assert (
        "train and ood.x share 1 identical image, such as train/b/3.png = ood/copy.bmp" in out
        and "1 problem found" in out
    )


@pytest.mark.parametrize("name", shipped())
def test_every_shipped_config_parses(name):
    recipe = ["--config", "cifar100_lt"] * ("/" in name)
    method = ["--config", name.replace("imagenet/", "")] * ("methods/imagenet/" in name)
    config = RunConfig([*recipe, *method, "--config", name]).resolved()
    written = yaml.safe_load(shipped()[name].read_text())
    assert config["data"] | written.get("data", {}) | {"root": config["data"]["root"]} == config["data"]


def test_later_files_override_and_a_later_ood_replaces_the_earlier_whole(tmp_path):
    (tmp_path / "mine.yaml").write_bytes(b"\xef\xbb\xbfdata:\r\n  ood: {a: b}\r\nmodel:\r\n  optimizer: {lr: 1e-3}\r\n")
    args = ["--config", "demo", "--config", "methods/pascl", f"--config={tmp_path / 'mine.yaml'}", *map(str, QUICK)]
    cli = RunConfig(args)
    assert cli.resolved()["data"]["ood"] == {"a": "b"}
    assert (cli.model.name, cli.model.backbone, cli.model.optimizer_config.name, cli.model.optimizer_config.lr) == (
        "pascl",
        "narrow",
        "adam",
        1e-3,
    )


def test_help_needs_no_torch_and_names_only_real_options():
    code = "import sys, ltood.cli as c; c.run('train', ['--help']); c.run('evaluate', ['-h'])"
    code += "; sys.exit('torch' in sys.modules)"
    status, output = python("-c", code)
    assert status == 0 and "--checkpoint" in output
    known = set(RunConfig([], ltood.evaluate).parser._option_string_actions) | {"--help_all"}
    assert set(re.findall(r"--[\w.]+\w", output)) <= known


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["demo", "--model.optimizer.lr", "abc"], r"model.optimizer.lr.*float.*abc$"),
        (["demo", "--model.image_size", "abc"], r"model.image_size: abc is not valid.*int$"),
        (["frozen", "--model.mirror", "true"], r"Frozen has no option 'mirror'"),
    ],
)
def test_a_methods_bad_option_is_named_with_its_cause(args, message):
    with pytest.raises(ltood.InputError, match=message):
        RunConfig(["--config", *args])
