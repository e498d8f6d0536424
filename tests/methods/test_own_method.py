"""What a method of one's own can use: stages, further outputs, and a start from an earlier run."""

import re
import shlex
import shutil

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from torch import nn

import ltood
from ltood import methods
from ltood.features.bankfile import load_bank
from ltood.methods import Needs, Stage
from ltood.methods.engine.earlier_run import with_earlier_cost
from ltood.provenance import Provenance
from tests.methods.test_loop import NETWORK, fit
from tests.support import QUICK, ROOT, TINY, assert_same_weights, ltood_in_process, results

pytestmark = pytest.mark.usefixtures("no_report")
PAGE = (ROOT / "docs/own-method.md").read_text()
SMALL = [*TINY, "--model.backbone_args", "{widths: [8, 16]}", "--detectors", "[hpm]", "--data.ood_val", "{}"]
SMALL += ["--data.ood", "{digits: {path: 'digits:ood', limit: 40}}"]


def test_the_guide(tmp_path, monkeypatch, capsys):
    onnxruntime = pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "two_stage.py").write_text(re.search(r"```python\n(.*?)```", PAGE, re.S)[1])
    for line in re.findall(r"^ltood (.*)", PAGE, re.M):
        command, *args = shlex.split(line)
        assert ltood_in_process(command, *args, *([*QUICK, "--trainer.max_epochs", 5] * (command == "train"))) == 0
    assert capsys.readouterr().out.count("ltood train") == 8

    run = tmp_path / "runs/two_stage"
    bank, reported = np.load(run / "bank.npz"), np.load(run / "scores.npz")["scores/nearest_centre/test"]
    centres = np.stack([bank["outputs/projection/train"][bank["train_labels"] == c].mean(0) for c in range(7)])
    expected = -(bank["outputs/projection/test"] @ centres.T / np.linalg.norm(centres, axis=1)).max(1)
    np.testing.assert_allclose(reported, expected, atol=1e-5)
    assert load_bank(run / "bank.npz").ood["photos"].outputs["projection"].shape[1] == 32
    assert results(run)["accuracy"]["all"] > 70

    test, model = ltood.LongTailData(train="digits:train", test="digits:test").test, ltood.load_classifier(run)
    images = np.stack([model.preprocessing.crop(test.open(i)) for i in range(8)]).transpose(0, 3, 1, 2)
    [exported] = onnxruntime.InferenceSession("two_stage.onnx").run(["score"], {"images": images})
    np.testing.assert_allclose(exported, reported[:8], atol=1e-4)
    torch.testing.assert_close(ltood.load_classifier("runs/again").backbone.state_dict(), model.backbone.state_dict())


def test_the_guide_names_all_that_a_method_can_import():
    parts = [name for name in methods.__all__ if not isinstance(getattr(getattr(methods, name), "name", None), str)]
    assert len(parts) > 10 and [name for name in parts if not re.search(rf"`{name}\b", PAGE)] == []


class Staged(methods.PCERM):
    def __init__(self, plan, **kwargs):
        super().__init__(**kwargs)
        self.plan = plan

    def stages(self):
        return [Stage(**fields) for fields in self.plan]

    def build(self, counts):
        self.scale = nn.Parameter(torch.ones(()))
        self.fixed = nn.Parameter(torch.ones(()), requires_grad=False)

    def loss(self, batch):
        return super().loss(batch) * self.scale * self.fixed


class EachStep(Callback):
    """Lists which of some tensors each step has changed."""

    WATCHED = {
        "filter": "classifier.backbone.0.down.0.weight",
        "norm": "classifier.backbone.0.down.2.weight",
        "statistics": "classifier.backbone.0.down.2.running_mean",
        "head": "classifier.head.linear.weight",
        "scale": "scale",
        "fixed": "fixed",
    }

    def __init__(self):
        self.changed = []

    def on_train_batch_start(self, trainer, method, *_):
        self.before = {key: value.clone() for key, value in method.state_dict().items()}

    def on_train_batch_end(self, trainer, method, *_):
        after = method.state_dict()
        self.changed.append(" ".join(w for w, key in self.WATCHED.items() if not after[key].equal(self.before[key])))


def test_each_stage_sets_anew_what_is_trained():
    plan = [{"trains": "head", "frozen_statistics": True}, {}, {"trains": ["scale"]}, {"frozen_statistics": True}]
    method = Staged([*plan, {"trains": "norms_and_head"}], **NETWORK)
    fit(method, steps := EachStep(), max_steps=5)
    assert steps.changed == [
        "head scale",
        "filter norm statistics head scale",
        "statistics scale",
        "filter norm head scale",
        "norm statistics head scale",
    ]
    assert [name for name, parameter in method.named_parameters() if not parameter.requires_grad] == ["fixed"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [({"trains": "heads"}, "not 'heads'"), ({"trains": ["scal"]}, "mean 'scale'"), ({"schedule": "cos"}, "schedule")],
)
def test_a_wrong_stage_is_refused(fields, cause):
    with pytest.raises(ltood.InputError, match=cause):
        fit(Staged([fields], **NETWORK), max_steps=1)


def test_a_stage_has_its_own_batches_and_schedule():
    class Watching(methods.PCERM):
        def stages(self):
            return [Stage(), Stage(needs=Needs(by_class=True), lr_factor=0.5, schedule="linear")]

        def loss(self, batch):
            seen.append((batch.labels, self.trainer.optimizers[0].param_groups[0]["lr"]))
            return super().loss(batch)

    seen = []
    fit(Watching(**NETWORK, optimizer={"lr": 0.08, "schedule": "constant"}), max_steps=8)
    labels, rates = zip(*seen, strict=True)
    assert rates == pytest.approx([0.04, 0.08, 0.08, 0.08, 0.04, 0.03, 0.02, 0.01])
    by_image, by_class = torch.cat(labels[:4]).bincount(), torch.cat(labels[4:]).bincount()
    assert by_image[0] > 3 * by_image[-1] and by_class.max() - by_class.min() <= 2


@pytest.mark.parametrize(
    ("outputs", "cause"), [({"logits": [2]}, "cannot be named"), ({"mine": [3]}, "a row for each")]
)
def test_an_output_that_no_bank_could_hold_is_refused(outputs, cause):
    model = ltood.Classifier(nn.Flatten(), nn.Linear(192, 5), ltood.Preprocessing(size=8))
    model.head.outputs = lambda features: {name: torch.zeros(shape) for name, shape in outputs.items()}
    with pytest.raises(ltood.InputError, match=cause):
        model(torch.zeros(2, 3, 8, 8))


def test_a_head_that_changes_only_forward_predicts_with_that():
    class Halving(ltood.LinearHead):
        def forward(self, features):
            return self.linear(features) / 2

    head, features = Halving(4, 3), torch.randn(2, 4)
    assert head.affine() == (None, None) and head.logits(features).equal(head.linear(features) / 2)


@ltood.register_head
class Sketching(ltood.LinearHead):
    def __init__(self, width, classes):
        super().__init__(width, classes)
        self.register_buffer("directions", torch.randn(width, 3))

    def outputs(self, features):
        return {"sketch": features @ self.directions}


class FrozenSketch(methods.Frozen):
    head = "sketching"


def test_the_feature_cache_never_gives_another_heads_outputs(tmp_path, embedded):
    data = {"train": {"path": "digits:train", "limit": 70}, "test": {"path": "digits:test", "limit": 70}}
    for seed in (0, 1):
        torch.manual_seed(0)
        model = FrozenSketch(**NETWORK, pretrained=False)
        model.prepare(ltood.LongTailData(**data))
        model.classifier.head.directions += seed
        options = {"detectors": ["hpm"], "wandb": {"mode": "disabled"}, "trainer": {"accelerator": "cpu"}}
        embedded.clear()
        ltood.train(data=data, model=model, output=tmp_path / str(seed), **options)
    test = load_bank(tmp_path / "1/bank.npz").test
    assert not embedded
    torch.testing.assert_close(test.outputs["sketch"], test.features @ model.classifier.head.directions)


def interrupted(monkeypatch, *args):
    """Train for one epoch, and leave a checkpoint."""
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(methods.Method, "on_train_epoch_start", lambda self: 1 / (1 - self.current_epoch))
        ltood_in_process("train", *args, "--checkpoint_seconds", 0)


def test_a_start_from_an_earlier_run_pays_for_it_even_after_a_resume(tmp_path, monkeypatch, capsys):
    for seed in (0, 1):
        first = ["--model", "OE", "--seed_everything", seed, "--output", tmp_path / f"first{seed}"]
        assert ltood_in_process("train", *SMALL, *first) == 0
    earlier, before = results(tmp_path / "first0"), ltood.load_classifier(tmp_path / "first0")
    later = [*SMALL, "--model", "MiSLAS", "--model.start_from", tmp_path / "first{seed}"]
    assert ltood_in_process("train", *later, "--data.imbalance", 5, "--output", tmp_path / "bad") == 2
    assert ltood_in_process("train", *later, "--model.image_size", 8, "--output", tmp_path / "bad") == 2
    assert re.search("(?s)trained on other images.*has the image_size 16, not 8", capsys.readouterr().err)
    assert ltood_in_process("train", *later, "--seed_everything", 1, "--output", tmp_path / "other") == 0
    assert ltood_in_process("train", *later, "--output", tmp_path / "unbroken") == 0
    interrupted(monkeypatch, *later, "--output", tmp_path / "resumed")
    shutil.rmtree(tmp_path / "first0")
    monkeypatch.setattr("ltood.TrainingCost._now", lambda self: 0.0)
    own = torch.load(tmp_path / "resumed/last.ckpt", weights_only=True)["callbacks"]["TrainingCost"]["seconds"]
    assert ltood_in_process("train", *later, "--output", tmp_path / "resumed") == 0

    assert_same_weights(tmp_path / "resumed", tmp_path / "unbroken")
    found, after = results(tmp_path / "resumed"), ltood.load_classifier(tmp_path / "resumed")
    assert found["cost"]["train_seconds"] == pytest.approx(own + earlier["cost"]["train_seconds"])
    assert found["method"] == "mislas" and found["recipe"] == results(tmp_path / "other")["recipe"]
    assert found["settings"]["data.aux"] == earlier["settings"]["data.aux"]
    assert after.provenance.trained_outliers == before.provenance.trained_outliers
    torch.testing.assert_close(list(after.backbone.parameters()), list(before.backbone.parameters()), rtol=0, atol=0)


def test_an_earlier_cost_is_added_in_device_seconds_and_an_unknown_one_is_marked():
    own = {"train_seconds": 10.0, "devices": 2, "device_name": "B"}
    earlier = Provenance("erm", cost={"train_seconds": 100.0, "devices": 8, "device_name": "A", "excludes": "x"})
    expected = {"train_seconds": 410.0, "devices": 2, "device_name": "A + B", "excludes": "x"}
    assert with_earlier_cost(own, earlier) == expected
    assert with_earlier_cost(own, Provenance("erm")) == own | {"excludes": "the erm model that it started from"}


@pytest.mark.parametrize("kind", [methods.COCL, methods.PASCL])
def test_a_run_of_an_earlier_revision_resumes_as_that_and_is_no_seed_of_a_new_one(kind, tmp_path, monkeypatch):
    args = [*SMALL, "--model", kind.__name__]
    with monkeypatch.context() as patch:
        patch.setattr(kind, "revision", 1)
        patch.setattr(kind, "head_args", methods.Method.head_args)
        patch.setattr(kind, "architecture", methods.Method.architecture)
        assert ltood_in_process("train", *args, "--output", tmp_path / "old") == 0
        interrupted(monkeypatch, *args, "--output", tmp_path / "resumed")
    for name in ("resumed", "new"):
        assert ltood_in_process("train", *args, "--output", tmp_path / name) == 0
    old, resumed, new = (results(tmp_path / name) for name in ("old", "resumed", "new"))
    for key in ("recipe", "model_id"):
        assert old[key] == resumed[key] != new[key]
    assert old["own_detector"] == resumed["own_detector"]
