"""Networks as other projects write them: with other names, several experts, one channel, or in a package."""

import pickle
import re
import sys

import numpy as np
import pytest
import torch
import torchvision
from torch import nn
from torch.nn import functional as F
from torchvision.models.resnet import Bottleneck

import ltood
from ltood.checkpoints.own import save_classifier
from tests.models.networks import QUARTER, NormedLinear, ResNet, assert_gives, load, renamed, seasoned
from tests.support import noise

M2M = {"^conv1": "conv_1_3x3", "^bn1": "bn_1", "^layer": "stage_", r"(conv|bn)1\.": r"\1_a.", r"(conv|bn)2\.": r"\1_b."}
SEQUENTIAL = {
    r"^conv1\.": "conv1.0.",
    r"^bn1\.": "conv1.1.",
    r"^layer(\d)": lambda match: f"conv{int(match[1]) + 1}_x",
    r"\.(conv|bn)(\d)": lambda match: f".residual_function.{3 * int(match[2]) - 3 + (match[1] == 'bn')}",
}
UNITS = {r"^(conv|bn)1": r"features.start.\1", r"^layer(\d)\.(\d+)": r"features.stage\1.unit\2", "shortcut": "skip"}


def bottlenecks():
    network = torchvision.models.ResNet(Bottleneck, [1, 2, 1, 1], num_classes=5)
    network.conv1 = nn.Conv2d(3, 64, 3, 1, 1, bias=False)
    network.maxpool = nn.Identity()
    return network


@pytest.mark.parametrize("names", [SEQUENTIAL, UNITS])
@pytest.mark.parametrize("build", [lambda: ResNet(11, 4, projection=True, head=nn.Linear(16, 5)), bottlenecks])
def test_a_resnet_is_recognised_under_any_names(build, names, tmp_path):
    theirs = seasoned(build())
    assert_gives(load(tmp_path, {"model": renamed(theirs, names)}, preprocessing=QUARTER), theirs)


def test_one_copy_is_chosen_under_any_names(tmp_path):
    plain, ema = (seasoned(ResNet(projection=True, head=nn.Linear(32, 5))) for _ in range(2))
    content = renamed(plain, SEQUENTIAL) | renamed(ema, SEQUENTIAL | {"^": "ema."})
    for name, theirs in [("model", plain), ("ema", ema)]:
        assert_gives(load(tmp_path, content, preprocessing=QUARTER, weights=name), theirs)


def test_m2ms_file_gets_its_shortcuts_and_its_normalisation(tmp_path):
    theirs = seasoned(ResNet(3, 16, head=nn.Linear(64, 10)))
    theirs.layer2[0].pad = theirs.layer3[0].pad = lambda x: torch.cat([x, 0 * x], 1)[:, :, ::2, ::2]
    model = load(tmp_path, {"net": renamed(theirs, M2M), "rng_state": torch.get_rng_state()})
    assert (model.provenance.method, model.preprocessing.std) == ("m2m", (0.2023, 0.1994, 0.2010))
    assert_gives(model, theirs)


def test_the_shortcut_of_an_unknown_project_is_asked_for(tmp_path):
    theirs = seasoned(ResNet(head=nn.Linear(32, 5)))
    for images in (None, [noise(seed) for seed in range(32)]):
        with pytest.raises(ltood.InputError, match=r"--network_args '{shortcut: centred}'"):
            load(tmp_path, renamed(theirs, UNITS), preprocessing=QUARTER, images=images)
    model = load(tmp_path, renamed(theirs, UNITS), preprocessing=QUARTER, network_args={"shortcut": "centred"})
    assert_gives(model, theirs)


def test_what_only_resembles_a_resnet_is_not_taken_for_one(tmp_path):
    preactivated = ResNet(head=nn.Linear(32, 5))
    preactivated.layer2[0].bn1 = nn.BatchNorm2d(8)
    weights = renamed(ResNet(2, head=nn.Linear(32, 5)), UNITS)
    with torch.device("meta"):
        vgg = torchvision.models.vgg11_bn().features
    for content in (
        renamed(preactivated, UNITS),
        dict(sorted(weights.items(), key=lambda item: "stage1.unit0" in item[0])),
        {key: torch.zeros(1).expand(value.shape) if value.ndim else 0 for key, value in vgg.state_dict().items()},
    ):
        with pytest.raises(ltood.InputError, match="fit no known format"):
            load(tmp_path, content, preprocessing=QUARTER)


class Experts(nn.Module):
    """As RIDE: a shared stem, and the mean logits of experts that each have their own last stage and cosine head."""

    def __init__(self, mix="mean"):
        super().__init__()
        self.shared = nn.Conv2d(3, 4, 3, 2)
        self.stages = nn.ModuleList(nn.Conv2d(4, 6, 3) for _ in range(3))
        self.heads = nn.ModuleList(NormedLinear(6, 5) for _ in range(3))
        self.spare = nn.Linear(4, 5)
        self.mix = mix

    def forward(self, x):
        x = self.shared(x).relu()
        self.kept, self.features = [self.spare(x.mean((2, 3)))], []
        for stage, head in zip(self.stages, self.heads, strict=True):
            self.features.append(stage(x).tanh().mean((2, 3)))
            self.kept.append(30 * head(self.features[-1]))
        logits = torch.stack(self.kept[1:], 1)
        if self.mix == "probabilities":
            return logits.softmax(2).mean(1)
        return {"output": logits.mean(1), "logits": logits} if self.mix == "dict" else logits.mean(1)


@pytest.mark.parametrize("mix", ["mean", "dict"])
def test_experts_give_their_mean_logits_and_all_their_features(mix, tmp_path):
    theirs = Experts(mix)
    theirs(torch.rand(2, 3, 32, 32))  # it now keeps results, as after a training step
    model = ltood.load_classifier(theirs, preprocessing=QUARTER | {"size": 32})
    theirs.mix = "mean"
    features = assert_gives(model, theirs).features
    torch.testing.assert_close(features, torch.cat([F.normalize(part) for part in theirs.features], 1))
    save_classifier(model, tmp_path / "model.ckpt")
    assert_gives(ltood.load_classifier(tmp_path, network=Experts), theirs)


def test_a_mean_of_probabilities_is_not_passed_off_as_logits():
    with pytest.raises(ltood.InputError, match="or from a sum of such layers"):
        ltood.load_classifier(Experts("probabilities"), preprocessing=QUARTER | {"size": 32})


def test_heads_on_the_same_features_have_them_once():
    class Heads(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.one, self.two = ResNet(), nn.Linear(32, 5), nn.Linear(32, 5)

        def forward(self, x):
            features = self.body(x)
            return self.one(features) + self.two(features)

    theirs = seasoned(Heads())
    model = ltood.load_classifier(theirs, preprocessing=QUARTER | {"size": 16})
    assert assert_gives(model, theirs).features.shape == (3, 32)


def grey_convolutions():
    return nn.Sequential(nn.Conv2d(1, 4, 5), nn.ReLU(), nn.Flatten(), nn.Linear(4 * 24 * 24, 3))


def grey_perceptron():
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 9), nn.ReLU(), nn.Linear(9, 3))


@pytest.mark.parametrize("network", [grey_convolutions, grey_perceptron])
@torch.no_grad()
def test_a_network_of_one_channel_sees_pillows_grey(network, tmp_path):
    theirs = network()
    with pytest.raises(ltood.InputError, match="one mean and one std"):
        ltood.load_classifier(theirs, preprocessing={"size": 28, "mean": (0.4, 0.5, 0.6), "std": [1]})
    with pytest.raises(ltood.InputError, match=re.escape("mean: [0.1307, 0.1307, 0.1307]")):
        ltood.load_classifier(theirs, preprocessing={"size": 28})
    model = load(
        tmp_path, theirs.state_dict(), network=network, preprocessing={"size": 28, "mean": (0.2,), "std": [0.3]}
    )
    save_classifier(model, tmp_path / "model.ckpt")
    picture = noise(0, 28, 28)
    expected = theirs((torch.tensor(np.array(picture.convert("F")))[None, None] / 255 - 0.2) / 0.3)
    for ours in (model, ltood.load_classifier(tmp_path, network=network)):
        logits = ours(torch.tensor(np.array(picture)).permute(2, 0, 1)[None]).logits
        torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("build", "size"), [(Experts, 16), (grey_perceptron, 28)])
def test_experts_and_grey_networks_are_exported_for_any_batch_size(build, size):
    model = ltood.load_classifier(build(), preprocessing=QUARTER | {"size": size})
    images = torch.randint(256, (5, 3, size, size), dtype=torch.uint8)
    program = torch.export.export(model, (images[:2],), dynamic_shapes=({0: torch.export.Dim("batch")},))
    torch.testing.assert_close(program.module()(images).logits, model(images).logits)


NET = """
from torch import nn
from project_base import CLASSES
from ..parts import WIDTH

def net():
    return nn.Sequential(nn.Flatten(), nn.Linear(192, WIDTH), nn.ReLU(), nn.Linear(WIDTH, CLASSES))
"""


@pytest.mark.parametrize("init", [None, "from .nets.small import net"])
def test_files_with_relative_imports_in_packages_of_the_same_name(init, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    try:
        for project, width in [("one", 6), ("two", 7), ("one", 8)]:
            package = tmp_path / project / "project_models"
            (package / "nets").mkdir(parents=True, exist_ok=True)
            (package.parent / "project_base.py").write_text("CLASSES = 3")
            (package / "parts.py").write_text(f"WIDTH = {width}")
            (package / "nets" / "small.py").write_text(NET)
            if init:
                (package / "__init__.py").write_text(init)
            theirs = nn.Sequential(nn.Flatten(), nn.Linear(192, width), nn.ReLU(), nn.Linear(width, 3))
            for file in ["nets/small.py", *(["__init__.py"] if init else [])]:
                options = {"network": f"{package / file}:net", "preprocessing": QUARTER | {"size": 8}}
                assert_gives(load(tmp_path, theirs.state_dict(), **options), theirs)
    finally:
        for name in [name for name in sys.modules if name.startswith("project_")]:
            del sys.modules[name]


@pytest.mark.parametrize(
    "save",
    [
        lambda state, file: torch.save(state, file, pickle_protocol=4),
        lambda state, file: torch.save(state, file, pickle_protocol=5, _use_new_zipfile_serialization=False),
        lambda state, file: file.write_bytes(pickle.dumps(state, 4)),
    ],
)
def test_a_newer_pickle_protocol_is_named_as_the_cause(save, tmp_path):
    save(nn.Linear(2, 2).state_dict(), tmp_path / "weights.pth")
    with pytest.raises(ltood.InputError, match=r"weights\.pth was saved with pickle protocol 4 or 5"):
        ltood.load_classifier(tmp_path / "weights.pth")
