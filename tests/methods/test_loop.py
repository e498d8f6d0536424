"""The shared loop, with every method on it."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback, Trainer, seed_everything
from torch.utils._python_dispatch import TorchDispatchMode

import ltood
from ltood import methods
from ltood.api.config.files import shipped
from ltood.data.images import ImageSet, Pixels
from ltood.data.loading.augment import Augment
from ltood.data.loading.loaders import Batch
from ltood.methods.engine.optimizers import OptimizerConfig
from tests.methods.test_adapt import NAME, SHAPE
from tests.support import TINY, ltood_in_process, results

OVERLAYS = [name for name in shipped() if name.startswith("methods/") and name.count("/") == 1]
CLASSES = [kind for kind in vars(methods).values() if hasattr(kind, "loss") and hasattr(kind, "name")]
NETWORK = {"backbone": "narrow", "backbone_args": {"widths": [8, 16]}, "image_size": 16}
TRANSFORMER = {"backbone": NAME, "backbone_args": SHAPE, "pretrained": False, "image_size": 28}


def digits(**options):
    return ltood.LongTailData(train="digits", test="digits", aux="photos:aux", imbalance=10, batch_size=32, **options)


def fit(method, *callbacks, data=None, **options):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    Trainer(accelerator="cpu", callbacks=list(callbacks), **quiet, **options).fit(method, datamodule=data or digits())


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_every_method_learns_and_reports_its_own_score(overlay, tmp_path, no_report):
    short = ["--data.batch_size", 32, "--trainer.max_epochs", 7, "--model.backbone_args", "{widths: [8, 16, 48]}"]
    short += ["--model.optimizer.name", "muon", "--model.optimizer.lr", 0.03, "--detectors", "[hpm]"]
    short += ["--model.optimizer.rest_lr", 0.02]
    assert ltood_in_process("train", *TINY, "--config", overlay, *short, "--output", tmp_path) == 0
    found = results(tmp_path)
    assert found["method"] == overlay.removeprefix("methods/")
    assert found["accuracy"]["all"] > 35  # chance is 14
    assert set(found["detectors"]) == {"hpm", found["own_detector"] or "hpm"}
    assert ltood.load_classifier(tmp_path).provenance.cost == found["cost"]


class HostTraffic(TorchDispatchMode, Callback):
    """Records the operations that would make a GPU wait, between the second step's start and the fifth's."""

    WAITS = ("_local_scalar_dense", "nonzero", "masked_select", "unique", "lift_fresh", "bincount", "equal")

    def __init__(self):
        super().__init__()
        self.seen, self.waits = 0, []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.__name__
        masks = name.startswith("index.") and any(getattr(i, "dtype", None) == torch.bool for i in args[1])
        self.seen += 1
        self.waits += [name] * (masks or any(word in name for word in self.WAITS))
        return operation(*args, **kwargs or {})

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if batch_idx == 1:
            self.__enter__()
        if batch_idx == 4:
            self.__exit__(None, None, None)


@pytest.mark.parametrize("kind", CLASSES)
def test_no_step_waits_for_the_device_and_bf16_works(kind):
    augment = Augment(jitter=0.8, greyscale=0.2, cutout=0.2)
    network = TRANSFORMER if kind is methods.Adapt else NETWORK
    method, watcher = kind(**network, augment=augment), HostTraffic()
    fit(method, watcher, ltood.TrainingCost(), max_epochs=1, limit_train_batches=5, precision="bf16-mixed")
    assert watcher.seen > 500 and watcher.waits == []
    assert np.isfinite(method.classifier.provenance.history[0]["train/loss"])


def test_the_watcher_would_notice_a_wait():
    class Waiting(methods.PCERM):
        def loss(self, batch):
            return super().loss(batch) * float(batch.labels[0] >= 0)

    fit(Waiting(**NETWORK), watcher := HostTraffic(), max_epochs=1, limit_train_batches=5)
    assert len(watcher.waits) == 3


@pytest.mark.parametrize("kind", [methods.PASCL, methods.EAT, methods.COCL])
@pytest.mark.parametrize("label", [0, 1])
def test_a_batch_of_only_head_or_only_tail_images_trains_every_parameter(kind, label):
    noises = np.random.default_rng(0).integers(256, size=(3, 40, 16, 16), dtype=np.uint8)
    train, test, aux = (ImageSet.whole(Pixels("noise", a), np.repeat(range(5), [2, 20, 3, 9, 6])) for a in noises)
    method = kind(**NETWORK)
    method.prepare(ltood.LongTailData(train=train, test=test, aux=aux, batch_size=4))
    assert method.class_rank.tolist() == [4, 0, 3, 1, 2]
    torch.testing.assert_close(method.log_prior.exp(), torch.tensor([2, 20, 3, 9, 6]) / 40)
    x, views = torch.randint(256, (4, 3, 16, 16), dtype=torch.uint8), method.stages()[0].needs.views
    method.loss(Batch([x] * views, torch.full((4,), label), x, False)).backward()
    assert all(parameter.grad.isfinite().all() for parameter in method.parameters() if parameter.requires_grad)


class Changes(Callback):
    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        self.before = {key: value.clone() for key, value in pl_module.classifier.state_dict().items()}

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        after = pl_module.classifier.state_dict()
        self.changed = {key for key in after if not torch.equal(after[key], self.before[key])}


@pytest.mark.parametrize(
    ("kind", "norms", "statistics"),
    [(methods.PASCL, True, True), (methods.EAT, False, True), (methods.AdaptOD, False, False)],
)
def test_even_one_epoch_ends_in_the_second_stage_which_changes_only_its_part(kind, norms, statistics):
    fit(kind(**NETWORK), last := Changes(), max_epochs=1)
    assert "head.linear.weight" in last.changed and "backbone.0.down.0.weight" not in last.changed
    assert ("backbone.0.down.2.weight" in last.changed) == norms
    assert ("backbone.0.down.2.running_mean" in last.changed) == statistics


@pytest.mark.parametrize("stops_at", [2, 6])
def test_pascl_scores_with_the_network_as_its_first_stage_left_it(stops_at):
    class Watcher(Callback):
        def on_train_batch_end(self, trainer, method, *_):
            trainer.should_stop = trainer.global_step == stops_at
            if trainer.global_step <= 3:
                self.first = deepcopy(method.classifier).eval()

    fit(method := methods.PASCL(**NETWORK, stage2_share=0.5), watcher := Watcher(), max_steps=6)
    images = torch.randint(256, (4, 3, 16, 16), dtype=torch.uint8)
    first, last = watcher.first(images), method.eval()(images)
    torch.testing.assert_close(last.outlier_score, -first.logits.double().softmax(1).amax(1))
    assert last.logits.equal(first.logits) == (stops_at == 2)


@pytest.mark.parametrize(("zero_init", "least"), [(None, 0), (False, 1)])
def test_a_resnet_can_start_with_every_batchnorm_scale_at_one(zero_init, least):
    method = methods.PCERM(backbone="test_resnet", zero_init=zero_init)
    method.prepare(digits())
    assert min(layer.weight.min() for layer in method.modules() if isinstance(layer, torch.nn.BatchNorm2d)) == least


def test_on_large_images_eat_halves_the_classes_and_patt_cuts_nothing_out():
    eat, patt = (kind(**NETWORK | {"image_size": 72}) for kind in (methods.EAT, methods.PATT))
    eat.prepare(digits())
    patt.prepare(digits())
    assert eat.head_end == eat.tail_start == 3.5 and patt.first_view.cutout == 0


def test_early_steps_see_smaller_images():
    method, sizes = methods.PCERM(**NETWORK, early_size=8, early_share=0.5), []
    method.prepare(data := digits())
    method.classifier.backbone.register_forward_pre_hook(lambda module, inputs: sizes.append(inputs[0].shape[-1]))
    fit(method, data=data, max_epochs=1, limit_train_batches=4)
    assert sizes == [8, 8, 16, 16]


@pytest.mark.parametrize("backbone", ["test_resnet", "test_vit", "test_convnext"])
def test_any_timm_backbone_trains(backbone):
    seed_everything(0)
    method = methods.PCERM(backbone=backbone, optimizer=OptimizerConfig("adamw", 1e-3))
    fit(method, max_epochs=2)
    first, second = (point["train/loss"] for point in method.classifier.provenance.history)
    assert second < first


def test_a_compiled_backbone_keeps_its_checkpoint_keys_and_is_evaluated_eagerly(tmp_path, monkeypatch, no_report):
    graphs, real = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda function, mode: real(function, backend=backend))
    assert ltood_in_process("train", *TINY, "--model.compile", "reduce-overhead", "--output", tmp_path) == 0
    assert len(graphs) == 1 and ltood.load_classifier(tmp_path).num_classes == 7
