"""Choosing and checking the normalisation and the stem from a model's BatchNorms."""

import json
import re

import pytest
import torch
import yaml
from sklearn.datasets import load_sample_images
from torch import nn
from torch.nn import functional as F
from torchvision.transforms import v2

import ltood
from ltood.checkpoints.foreign.reading import COMMON
from ltood.checkpoints.own import save_classifier
from ltood.data.sources.source import open_source
from tests.models.networks import QUARTER, ResNet, assert_gives, load, renamed, seasoned
from tests.support import noise


@pytest.fixture(scope="module")
def photos():
    """uint8 (600, 3, 32, 32): pieces of scikit-learn's two photographs."""
    torch.manual_seed(0)
    piece = v2.RandomResizedCrop(32, scale=(0.05, 0.5))
    pictures = [torch.tensor(image[::4, ::4]).permute(2, 0, 1) for image in load_sample_images().images]
    return torch.stack([piece(pictures[i % 2]) for i in range(600)])


@torch.no_grad()
def trained_on(photos, normalisation, pad=None, **options):
    """A network whose BatchNorms have seen the images through the usual CIFAR recipe."""
    network = ResNet(head=nn.Linear(32, 5), **options)
    network.layer2[0].pad = network.layer3[0].pad = pad
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    recipe = v2.Compose([v2.RandomCrop(32, padding=4), v2.RandomHorizontalFlip()])
    network(v2.Normalize(*COMMON[normalisation])(torch.stack([*map(recipe, photos)]) / 255))
    return network.eval()


def pasted(refusal):
    return yaml.safe_load(re.search(r"--preprocessing '(.*?)'", str(refusal.value))[1])


@pytest.mark.parametrize("name", ["CIFAR-10, std 0.20", "ImageNet", "none", "ImageNet, mean only"])
def test_auto_finds_the_normalisation_and_the_question_names_it(name, photos, tmp_path):
    theirs = trained_on(photos[:300], name)
    model = load(tmp_path, theirs.state_dict(), preprocessing="auto", images=photos[300:])
    assert (model.preprocessing.mean, model.preprocessing.std) == COMMON[name]
    assert_gives(model, theirs)
    evidence = model.provenance.evidence
    assert evidence == json.loads(json.dumps(evidence)) and name in evidence["summary"]
    with pytest.raises(ltood.InputError, match="no file records its normalisation") as refusal:
        load(tmp_path, theirs.state_dict(), images=photos[300:])
    assert load(tmp_path, theirs.state_dict(), preprocessing=pasted(refusal)).preprocessing == model.preprocessing


def test_a_contradicted_normalisation_is_an_error(photos, tmp_path):
    weights = trained_on(photos[:300], "ImageNet").state_dict()
    wrong = {"mean": (0.5, 0.5, 0.5), "std": (0.5, 0.5, 0.5)}
    with pytest.raises(ltood.InputError, match="contradict") as refusal:
        load(tmp_path, weights, preprocessing=wrong, images=photos[300:])
    assert tuple(pasted(refusal)["std"]) == COMMON["ImageNet"][1]
    assert load(tmp_path, weights, preprocessing=wrong | {"check": False}, images=photos).preprocessing.std[0] == 0.5


def test_a_max_pool_that_the_keys_do_not_show(photos, tmp_path):
    theirs = trained_on(photos[:300], "ImageNet", pool=True)
    stated = dict(zip(("mean", "std"), COMMON["ImageNet"], strict=True))
    with pytest.raises(ltood.InputError, match=r"trained with a max-pool.*--stem cifar_pooled"):
        load(tmp_path, theirs.state_dict(), preprocessing=stated, images=photos[300:])
    for options in ({"preprocessing": stated, "stem": "cifar_pooled"}, {"preprocessing": "auto"}):
        model = load(tmp_path, theirs.state_dict(), images=photos[300:], **options)
        save_classifier(model, tmp_path / "model.ckpt")
        assert_gives(model, theirs)
        assert_gives(ltood.load_classifier(tmp_path), theirs)


def appended(x):
    return torch.cat([x, 0 * x], 1)


@pytest.mark.parametrize("pad", [lambda x: appended(x[:, :, ::2, ::2]), lambda x: appended(F.avg_pool2d(x, 2))])
def test_another_shortcut_that_the_keys_do_not_show(pad, photos, tmp_path):
    theirs = trained_on(photos[:300], "ImageNet", pad)
    model = load(tmp_path, theirs.state_dict(), preprocessing="auto", images=photos[300:])
    assert "appended" in model.provenance.evidence["summary"]
    save_classifier(model, tmp_path / "model.ckpt")
    assert_gives(model, theirs)
    assert_gives(ltood.load_classifier(tmp_path), theirs)


@pytest.mark.parametrize("pad", [None, lambda x: appended(x[:, :, ::2, ::2])])
def test_the_statistics_give_the_shortcut_of_an_unknown_project(pad, photos, tmp_path):
    theirs = trained_on(photos[:300], "ImageNet", pad)
    weights = renamed(theirs, {"^layer": "group"})
    assert_gives(load(tmp_path, weights, preprocessing="auto", images=photos[300:]), theirs)


def test_a_shortcut_of_no_known_kind_is_refused(photos, tmp_path):
    theirs = trained_on(photos[:300], "ImageNet", lambda x: x[:, :, ::2, ::2].repeat(1, 2, 1, 1))
    with pytest.raises(ltood.InputError, match=r"contradict the usual zero-padding shortcut.*--network"):
        load(tmp_path, theirs.state_dict(), preprocessing="auto", images=photos[300:])


def test_a_normalisation_that_does_not_fit_is_never_recommended(photos, tmp_path):
    weights = trained_on(photos[:300], "none").state_dict()
    weights["bn1.running_mean"] -= 0.25 * weights["conv1.weight"].sum((1, 2, 3))  # as with a mean of 0.25
    for preprocessing in ("auto", QUARTER):
        with pytest.raises(ltood.InputError, match=r"trained with: --preprocessing '{mean: \[R, G, B\]"):
            load(tmp_path, weights, preprocessing=preprocessing, images=photos[300:])
    model = load(tmp_path, weights, preprocessing={"mean": (0, 0, 0), "std": (1, 1, 1)}, images=photos[300:])
    assert "unconfirmed" in model.provenance.evidence["summary"]


def test_other_images_raise_no_alarm_and_choose_nothing(photos, tmp_path):
    stated = dict(zip(("mean", "std"), COMMON["ImageNet"], strict=True))
    frozen = trained_on(photos[:200], "ImageNet")
    grey = photos[:100].float().mean(1, keepdim=True).expand(-1, 3, -1, -1).byte()
    for network, images in [
        (frozen, [noise(seed) for seed in range(40)]),
        (frozen, photos[:100] // 3 + 100),
        (frozen, grey),
        (seasoned(ResNet(head=nn.Linear(32, 5))), photos[:100]),
        (ResNet(head=nn.Linear(32, 5)), photos[:100]),
    ]:
        assert load(tmp_path, network.state_dict(), preprocessing=stated, images=images).preprocessing.std[0] == 0.229
        with pytest.raises(ltood.InputError, match="Give the one that it was trained with"):
            load(tmp_path, network.state_dict(), preprocessing="auto", images=images)


def test_larger_images_need_their_size_stated(tmp_path):
    images = [noise(seed, 64, 64) for seed in range(4)]
    with pytest.raises(ltood.InputError, match="size of its images"):
        load(tmp_path, ResNet(head=nn.Linear(32, 5)).state_dict(), preprocessing="auto", images=images)


@pytest.mark.parametrize("name", ["resnet32-d509ac18.th", "dice_cifar10_densenet.pth.tar"])
def test_released_files_get_their_own_normalisation(name, reference_data):
    released = reference_data.parent / "released"
    expected = json.loads((released / "expected.json").read_text())[name]
    train = open_source("cifar10_lt/train.parquet", "train", reference_data, labelled=True)
    model = ltood.load_classifier(released / name, preprocessing="auto", images=[*map(train.open, range(1000))])
    assert [list(model.preprocessing.mean), list(model.preprocessing.std)] == [expected["mean"], expected["std"]]
