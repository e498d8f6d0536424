"""The user's own code: `network`, ready modules and registered backbones."""

import sys

import pytest
import timm
import torch
from torch import nn
from torch.nn import functional as F

import ltood
from ltood.checkpoints.own import save_classifier
from ltood.models import backbones
from ltood.models.classifier import Architecture, Classifier
from tests.models.networks import QUARTER, Cosine, NormedLinear, ResNet, assert_gives, load, seasoned

SMALL = QUARTER | {"size": 16}
NETS = """
from torch import nn

class Net(nn.Module):
    def __init__(self, classes=10):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.ReLU(), nn.Conv2d(4, 6, 3, 2, 1), nn.ReLU())
        self.top = nn.Sequential(nn.Linear(96, 12), nn.ReLU(), nn.Dropout(), nn.Linear(12, classes))

    def forward(self, x):
        return self.top(self.body(x).view(len(x), -1))
"""


class Ending(nn.Module):
    """A network whose last steps are `end(features, its linear layer)`."""

    def __init__(self, end):
        super().__init__()
        self.fc = nn.Linear(32, 5)
        self.body = ResNet()
        self.spare = nn.Linear(32, 5)
        self.end = end

    def forward(self, x):
        return self.end(self.body(x), self.fc)


@pytest.mark.parametrize(
    "build",
    [
        lambda: ResNet(head=NormedLinear(32, 5)),
        lambda: ResNet(head=Cosine(32, 5, 16.0)),
        lambda: Ending(lambda h, fc: 20 * F.linear(F.normalize(h), F.normalize(fc.weight))),
        lambda: Ending(lambda h, fc: fc(h) / 2.5 * torch.arange(1, 6) - torch.arange(5)),
        lambda: Ending(lambda h, fc: fc(h / (1 + h.norm(dim=1, keepdim=True)))),
        lambda: nn.DataParallel(ResNet(head=nn.Linear(32, 5))),
    ],
)
def test_a_module_is_split_at_its_last_layer(build):
    theirs = seasoned(build()).train()
    model = ltood.load_classifier(theirs, preprocessing=SMALL)
    assert theirs.training
    assert model.midlevel.endswith("layer2")
    assert assert_gives(model, theirs.eval()).features.shape == (3, 32)


@pytest.mark.parametrize(
    "end",
    [
        lambda h, fc: (h, fc(h)),
        lambda h, fc: {"features": h, "logits": fc(h)},
        lambda h, fc: fc(h).log_softmax(1),
        lambda h, fc: F.softmax(fc(h), dim=1),
    ],
)
def test_the_logits_are_found_among_or_behind_the_outputs(end):
    theirs = seasoned(Ending(end))
    assert_gives(ltood.load_classifier(theirs, preprocessing=SMALL), lambda x: theirs.fc(theirs.body(x)))


@pytest.mark.parametrize(
    ("end", "message"),
    [
        (lambda h, fc: fc(h).tanh(), "does not come from one linear or cosine layer"),
        (lambda h, fc: fc(h) * h.norm(dim=1, keepdim=True), "does not come from one linear or cosine layer"),
        (lambda h, fc: fc(h) * fc(h.flip(1)), "does not come from one linear or cosine layer"),
        (lambda h, fc: (fc(h), fc(h.square())), "2 outputs that could be its logits"),
    ],
)
def test_a_split_that_would_not_give_the_logits_is_refused(end, message):
    with pytest.raises(ltood.InputError, match=message):
        ltood.load_classifier(seasoned(Ending(end)), preprocessing=SMALL)


def test_a_transformers_middle_is_three_quarters_up():
    theirs = timm.create_model("test_vit", img_size=32, num_classes=4).eval()
    del theirs.feature_info
    model = ltood.load_classifier(theirs, preprocessing=QUARTER | {"size": 32})
    assert model.midlevel == f"network.blocks.{3 * len(theirs.blocks) // 4 - 1}"
    assert assert_gives(model, theirs).midlevel.shape == (3, 2 * theirs.embed_dim)


def test_a_network_file_is_imported_only_when_it_is_named(tmp_path):
    (tmp_path / "my_nets.py").write_text(NETS)
    network = f"{tmp_path / 'my_nets.py'}:Net"
    exec(NETS, names := {})
    theirs = names["Net"](3).eval()
    content = {"state_dict": {f"model.{key}": value for key, value in theirs.state_dict().items()}}
    for options, message in [
        ({"network": network, "preprocessing": SMALL}, "wrong shape.*--network_args"),
        ({"network": network + "s"}, "Did you mean 'Net'"),
        ({"network": network, "network_args": {"classes": 3}}, "cannot take RGB images of 32 pixels.*size"),
        ({"network": network, "network_args": {"classes": 3}, "preprocessing": {"size": 16}}, "no trained BatchNorm"),
    ]:
        with pytest.raises(ltood.InputError, match=message):
            load(tmp_path, content, **options)
    model = load(tmp_path, content, network=network, network_args={"classes": 3}, preprocessing=SMALL)
    assert assert_gives(model, theirs).midlevel.shape == (3, 8)

    save_classifier(model, tmp_path / "model.ckpt")
    del sys.modules["my_nets"]
    with pytest.raises(ltood.InputError, match="Pass --network FILE:Net"):
        ltood.load_classifier(tmp_path)
    assert "my_nets" not in sys.modules
    assert_gives(ltood.load_classifier(tmp_path, network=network), theirs)


@pytest.mark.parametrize("has_head", [True, False])
@pytest.mark.parametrize("prefix", ["", "module.fc."])
def test_a_network_whose_head_was_saved_apart(has_head, prefix, tmp_path):
    def network():
        return ResNet(head=nn.Linear(32, 5) if has_head else None)

    body = seasoned(network())
    head = nn.Linear(32, 5)
    weights = {prefix + key: value for key, value in head.state_dict().items()}
    torch.save({"classifier": weights, "classes": list("abcde")}, tmp_path / "head.pth")
    stale = body.state_dict()
    body.linear = None
    for content in (stale, body.state_dict()):
        model = load(
            tmp_path, content, network=network, preprocessing=QUARTER | {"size": 32}, head=tmp_path / "head.pth"
        )
        assert_gives(model, lambda x: head(body(x)))
    assert model.provenance.classes == list("abcde")
    save_classifier(model, tmp_path / "model.ckpt")
    assert_gives(ltood.load_classifier(tmp_path, network=network), lambda x: head(body(x)))
    torch.save(nn.Linear(20, 7).state_dict(), tmp_path / "head.pth")
    with pytest.raises(ltood.InputError, match="fits no layer of network"):
        load(tmp_path, stale, network=network, preprocessing=SMALL, head=tmp_path / "head.pth")


def test_a_registered_backbone(tmp_path, monkeypatch):
    monkeypatch.setattr(backbones, "_registered", {})

    @backbones.register_backbone
    def MyBody(width=8):
        return ResNet(width=width)

    architecture = Architecture("MyBody", 3, backbone_args={"width": 4})
    model = seasoned(Classifier.build(architecture, backbones.stock_preprocessing("MyBody", 16)))
    assert (model.head.width, model.midlevel) == (16, "layer2")
    save_classifier(model, tmp_path / "model.ckpt")
    assert_gives(ltood.load_classifier(tmp_path), lambda x: model.head(model.backbone(x)))
    backbones._registered.clear()
    with pytest.raises(ltood.InputError, match=r"'mybody' is not registered.*--plugin FILE"):
        ltood.load_classifier(tmp_path)


def test_a_name_never_means_two_networks():
    def resnet18():
        return ResNet()

    with pytest.raises(ltood.InputError, match="already a backbone 'resnet18'"):
        backbones.register_backbone(resnet18)
