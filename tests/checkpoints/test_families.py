"""Small networks from their keys, their heads, and the wrappers that training scripts put around them."""

import argparse
import copy
import dataclasses
import datetime
import random
import re
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import timm
import torch
import torchvision
from lightning.fabric.utilities.data import AttributeDict
from torch import nn

import ltood
from ltood.checkpoints.own import save_classifier
from tests.models.networks import QUARTER, Cosine, NormedLinear, ResNet, assert_gives, densenet, load, seasoned


def under(prefix, module):
    return {prefix + key: value for key, value in module.state_dict().items()}


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (lambda: ResNet(3, 16, head=nn.Linear(64, 10)), "resnet20"),
        (lambda: ResNet(5, 4, projection=True, head=nn.Linear(16, 100)), "resnet32"),
        (lambda: ResNet(2, 12, head=nn.Linear(48, 3)), "cifar_resnet"),
        (lambda: densenet(3, 6, 0.5, 10), "densenet_bc"),
        (lambda: densenet(2, 5, 0.7, 4), "densenet_bc"),
        (lambda: densenet(2, 4, 0.5, 7, kuangliu=True), "densenet_bc"),
    ],
)
def test_small_networks_are_recognised_and_saved(build, name, tmp_path):
    theirs = seasoned(build())
    model = load(tmp_path, {"state_dict": under("module.", theirs), "best": torch.tensor(9.0)}, preprocessing=QUARTER)
    assert model.architecture.backbone == name
    assert assert_gives(model, theirs).midlevel is not None
    save_classifier(model, tmp_path / "model.ckpt")
    assert_gives(ltood.load_classifier(tmp_path), theirs)


def test_a_resnext_is_recognised(tmp_path):
    block = torchvision.models.resnet.Bottleneck
    theirs = seasoned(torchvision.models.ResNet(block, [1, 1, 1, 1], 5, groups=32, width_per_group=4))
    model = load(tmp_path, theirs.state_dict(), format="torchvision", preprocessing={"size": 32})
    assert_gives(model, theirs)


@pytest.mark.parametrize(
    ("head", "option"),
    [
        (lambda: nn.Linear(32, 5, bias=False), "linear"),
        (lambda: nn.Sequential(nn.Dropout(), nn.Linear(32, 5)), None),
        (lambda: NormedLinear(32, 5), None),
        (lambda: NormedLinear(32, 100), None),
        (lambda: NormedLinear(32, 32), "cosine"),
        (lambda: Cosine(32, 5, 16.0), "cosine"),
        (lambda: Cosine(32, 5, 30.0, stored=False), {"kind": "cosine", "scale": 30}),
        (lambda: Cosine(32, 5, 3.0, unit_features=False), "normed"),
    ],
)
def test_heads_give_their_own_logits(head, option, tmp_path):
    theirs = seasoned(ResNet(head=head()))
    assert_gives(load(tmp_path, theirs.state_dict(), preprocessing=QUARTER, head=option), theirs)


def test_long_tail_projects_layouts(tmp_path):
    body, head, other, scales = seasoned(ResNet()), nn.Linear(32, 100), nn.Linear(32, 100), torch.rand(100)
    mislas = {
        "state_dict_model": under("module.", body),
        "state_dict_classifier": under("module.fc.", head),
        "state_dict_lws_model": {"module.learned_norm": scales[None]},
    }
    classifier = under("module.fc.", head) | {"module.scales": scales}
    balms = {"state_dict_best": {"feat_model": under("module.", body), "classifier": classifier}, "centroids": None}
    glmc = body.state_dict() | under("fc.", other) | under("fc_cb.", head) | under("projection_head.0.", other)
    for name, content, factor in [("mislas", mislas, scales), ("balms", balms, scales), ("glmc", glmc, 1)]:
        model = load(tmp_path, content)
        assert (model.provenance.method, model.preprocessing.std) == (name, (0.2023, 0.1994, 0.2010))
        assert_gives(model, lambda x, factor=factor: factor * head(body(x)))


def test_a_head_in_a_file_of_its_own_replaces_the_backbones(tmp_path):
    body, head = seasoned(ResNet()), nn.Linear(32, 5)
    torch.save(head.state_dict(), tmp_path / "head.pth")
    with pytest.raises(ltood.InputError, match="--head FILE"):
        load(tmp_path, body.state_dict(), preprocessing=QUARTER)
    for stale in ({}, under("linear.", nn.Linear(32, 9))):
        model = load(tmp_path, body.state_dict() | stale, preprocessing=QUARTER, head=tmp_path / "head.pth")
        assert_gives(model, lambda x: head(body(x)))


@pytest.mark.parametrize(
    ("beside", "message"),
    [
        (lambda: under("head.", nn.Linear(5, 3)), "unexplained .head.weight.*--network"),
        (lambda: under("second.", nn.Linear(32, 3)), "2 layers on its features.*--head second"),
        (lambda: under("neck.", nn.BatchNorm1d(32)), "unexplained .neck.bias"),
        (lambda: under("projection.", nn.Linear(32, 32)), "may read the output of projection"),
        (lambda: {"temperature": torch.tensor(1.5)}, "unexplained .temperature.*--head"),
        (lambda: {"mean": torch.ones(3)}, "unexplained .mean"),
    ],
)
def test_what_could_change_the_logits_is_never_passed_over(beside, message, tmp_path):
    with pytest.raises(ltood.InputError, match=message):
        load(tmp_path, under("net.", ResNet(head=nn.Linear(32, 5))) | beside(), preprocessing=QUARTER)


@pytest.mark.parametrize(
    ("hidden", "last"),
    [
        ({"fc1": (32, 32)}, "fc2"),
        ({"pre_logits.fc": (32, 32)}, "classifier"),
        ({"proj": (32, 32)}, "classifier"),
        ({"linear.0": (32, 32)}, "linear.2"),
        ({"neck.0": (32, 48), "neck.2": (48, 32)}, "fc"),
    ],
)
def test_a_hidden_layer_is_never_dropped(hidden, last, tmp_path):
    weights = ResNet().state_dict()
    for name, sizes in hidden.items():
        weights |= under(f"{name}.", nn.Linear(*sizes))
    torch.save(nn.Linear(32, 5).state_dict(), tmp_path / "head.pth")
    for head in (None, last, tmp_path / "head.pth"):
        with pytest.raises(ltood.InputError, match=r"several layers.*--network") as refusal:
            load(tmp_path, weights | under(f"{last}.", nn.Linear(32, 5)), preprocessing=QUARTER, head=head)
        assert "--head" not in str(refusal.value)


@pytest.mark.parametrize("head", [lambda: nn.Linear(32, 5), lambda: NormedLinear(32, 5)])
def test_a_layer_named_linear_is_chosen_from_side_branches(head, tmp_path):
    theirs = seasoned(ResNet(head=head()))
    projection = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 128))
    weights = theirs.state_dict() | under("rot_head.", nn.Linear(32, 4)) | under("head.", projection)
    with pytest.raises(ltood.InputError, match=r"logits: --head linear \(5 outputs\)"):
        load(tmp_path, weights, preprocessing=QUARTER)
    assert_gives(load(tmp_path, weights, preprocessing=QUARTER, head="linear"), theirs)


@pytest.mark.parametrize("stored", [True, False])
def test_the_kind_of_a_layer_without_a_bias_is_asked_for(stored, tmp_path):
    weights = ResNet(head=Cosine(32, 5, 16.0, stored)).state_dict()
    for head in (None, {"scale": 16}):
        with pytest.raises(ltood.InputError, match=r"no bias.*--head '{kind: linear}'.*kind: cosine.*--network"):
            load(tmp_path, weights, preprocessing=QUARTER, head=head)


def test_a_number_of_unknown_meaning_needs_the_scale_stated(tmp_path):
    theirs = seasoned(ResNet(head=Cosine(32, 5, 16.0)))
    weights = {key.replace("scale", "logit_scale"): value for key, value in theirs.state_dict().items()}
    with pytest.raises(ltood.InputError, match=r"logit_scale = 16.*kind: KIND, scale: S.*--network"):
        load(tmp_path, weights, preprocessing=QUARTER, head="cosine")
    assert_gives(load(tmp_path, weights, preprocessing=QUARTER, head={"kind": "cosine", "scale": 16}), theirs)


@pytest.mark.parametrize(
    ("beside", "names"),
    [
        ({"classes": ("b", "c", "a")}, "bca"),
        ({"class_names": np.array(["b", "c", "a"])}, "bca"),
        ({"classes": ["a", "b", "c"], "class_to_idx": {"a": 2, "b": 0, "c": 1}}, "bca"),
        ({"hyper_parameters": AttributeDict(idx_to_class={"2": "a", "0": "b", "1": "c"})}, "bca"),
        ({"args": argparse.Namespace(classes=3, class_names=["b", "c", "a"])}, "bca"),
        ({"classes": ["a", "b"], "class_names": [4, 5, 6], "class_to_idx": {"a": 1, "b": 2, "c": 3}}, None),
    ],
)
def test_class_names_beside_the_weights(beside, names, tmp_path):
    model = load(tmp_path, {"model": ResNet(head=nn.Linear(32, 3)).state_dict()} | beside, preprocessing=QUARTER)
    assert model.provenance.classes == (names and list(names))


def test_an_average_of_the_parameters_alone(tmp_path):
    raw = seasoned(ResNet(head=nn.Linear(32, 5)))
    ema = copy.deepcopy(raw).requires_grad_(False)
    for parameter in ema.parameters():
        parameter *= 1.1
    listed = list(ema.parameters())
    for average in (dict(ema.named_parameters()), {"decay": 0.99, "shadow_params": listed}):
        content = {"model": raw.state_dict(), "ema": average}
        with pytest.raises(ltood.InputError, match="2 sets of weights"):
            load(tmp_path, content, preprocessing=QUARTER)
        for name, theirs in [("ema", ema), ("model", raw)]:
            assert_gives(load(tmp_path, content, preprocessing=QUARTER, weights=name), theirs)
    content = {"model": raw.state_dict(), "ema": {"shadow_params": listed[3:]}}
    with pytest.raises(ltood.InputError, match=r"shadow_params.*--weights model"):
        load(tmp_path, content, preprocessing=QUARTER)
    assert_gives(load(tmp_path, content, preprocessing=QUARTER, weights="model"), raw)


def test_weights_as_numpy_arrays(tmp_path):
    theirs = seasoned(ResNet(head=nn.Linear(32, 5)))
    arrays = {key: value.numpy() for key, value in theirs.state_dict().items()}
    assert_gives(load(tmp_path, arrays, preprocessing=QUARTER), theirs)


@dataclasses.dataclass
class Settings:
    lr: float = 0.1


def test_prefixes_losses_and_other_objects_beside_the_weights(tmp_path):
    theirs = seasoned(ResNet(head=nn.Linear(32, 5)))
    losses = {"criterion.weight": torch.ones(5), "ce.weight": torch.ones(5), "center_loss.centers": torch.ones(5, 32)}
    content = {
        "state_dict": losses | under("net._orig_mod.", theirs),
        "args": argparse.Namespace(model="mine", data=Path("/data"), counts=np.arange(5)),
        "hyper_parameters": AttributeDict(settings=Settings(), day=datetime.date(2024, 1, 1)),
        "model": nn.Sequential(nn.Linear(2, 2)),
        "names": np.array(["a", "b"]),
        "generators": [np.random.default_rng(0), np.random.RandomState(0), random.Random(0), torch.Generator()],
        "optimizer": torch.optim.Adam(theirs.parameters()).state_dict(),
    }
    assert_gives(load(tmp_path, content, preprocessing=QUARTER), theirs)


def test_arguments_and_paths_in_torchs_older_container(tmp_path):
    theirs = seasoned(ResNet(head=nn.Linear(32, 5)))
    content = {"model": theirs.state_dict(), "opt": argparse.Namespace(data=Path("/data"), counts=np.arange(5))}
    torch.save(content, tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    assert_gives(ltood.load_classifier(tmp_path / "old.pth", preprocessing=QUARTER), theirs)


def test_a_whole_pickled_model_is_refused(tmp_path):
    for content in (nn.Sequential(nn.Linear(2, 2)), {"model": nn.Sequential(nn.Linear(2, 2))}):
        with pytest.raises(ltood.InputError, match=r"pickled Python object.*state_dict"):
            load(tmp_path, content)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda raw, ema: {"state_dict": raw.state_dict(), "state_dict_ema": ema.state_dict()},
        lambda raw, ema: {
            "model": raw.state_dict(),
            "model_ema": torch.optim.swa_utils.AveragedModel(ema).state_dict(),
        },
        lambda raw, ema: {"state_dict": under("model.", raw) | under("ema.module.", ema)},
        lambda raw, ema: raw.state_dict() | under("ema_model.", ema),
        lambda raw, ema: {"current_model_state": under("net.", raw), "state_dict": under("net.", ema)},
    ],
)
def test_averaged_weights_are_chosen_by_name(wrap, tmp_path):
    raw, ema = (seasoned(ResNet(head=nn.Linear(32, 5))) for _ in range(2))
    with pytest.raises(ltood.InputError, match="2 sets of weights") as refusal:
        load(tmp_path, wrap(raw, ema), preprocessing=QUARTER)
    suggested = re.search(r"--weights (\S+)", str(refusal.value))[1]
    for name, theirs in [("ema", ema), (suggested, ema), ("model", raw)]:
        assert_gives(load(tmp_path, wrap(raw, ema), preprocessing=QUARTER, weights=name), theirs)
    with pytest.raises(ltood.InputError, match="names no one set"):
        load(tmp_path, raw.state_dict(), preprocessing=QUARTER, weights="ema")


def test_a_folder_of_lightnings(tmp_path):
    class Wrapper(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.backbone = seasoned(ResNet())
            self.classifier = nn.Linear(32, 4)
            self.loss = nn.CrossEntropyLoss(torch.ones(4))

    trainer = L.Trainer(accelerator="cpu", logger=False, enable_checkpointing=False)
    trainer.strategy.connect(theirs := Wrapper())
    trainer.save_checkpoint(tmp_path / "version_0" / "checkpoints" / "epoch=3.ckpt")
    assert_gives(
        ltood.load_classifier(tmp_path, preprocessing=QUARTER), nn.Sequential(theirs.backbone, theirs.classifier)
    )
    torch.save({}, tmp_path / "version_0" / "checkpoints" / "best.ckpt")
    with pytest.raises(ltood.InputError, match=r"2 checkpoints.*--checkpoint \S+best.ckpt"):
        ltood.load_classifier(tmp_path)


def test_timms_training_script_names_the_model_and_its_preprocessing(tmp_path):
    theirs = seasoned(timm.create_model("test_resnet", num_classes=7))
    arguments = argparse.Namespace(model="test_resnet", img_size=40, mean=[0.1, 0.2, 0.3], std=None, crop_pct=0.8)
    optimizer = torch.optim.SGD(theirs.parameters(), 0.1)
    timm.utils.CheckpointSaver(theirs, optimizer, args=arguments, checkpoint_dir=tmp_path).save_checkpoint(0, 1.0)
    model = ltood.load_classifier(tmp_path)
    assert (model.preprocessing.size, model.preprocessing.side, model.preprocessing.mean) == (40, 50, (0.1, 0.2, 0.3))
    assert_gives(model, theirs)


def test_an_unknown_network_is_told_the_next_step(tmp_path):
    with pytest.raises(ltood.InputError, match=r"2 keys \(0.weight; 0.bias\) fit no known format.*--network FILE:NAME"):
        load(tmp_path, nn.Sequential(nn.Linear(2, 2)).state_dict())
