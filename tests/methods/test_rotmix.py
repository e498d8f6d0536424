import numpy as np
import pytest
import torch

import ltood
from ltood.data.loading.augment import Augment
from ltood.data.loading.loaders import Batch
from ltood.methods import RotMix
from ltood.methods.rotmix import cut_and_mix, rotate
from ltood.methods.stages import Timetable


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_a_mixed_target_gives_each_class_its_share_of_the_pixels():
    labels = torch.arange(2000) % 5
    images, targets = cut_and_mix(labels[:, None, None, None].expand(-1, 3, 8, 8), torch.eye(5)[labels], chance=0.5)
    shares = np.stack([np.bincount(image.ravel(), minlength=5) / image.size for image in images.numpy()])
    np.testing.assert_allclose(targets, shares, atol=1e-6)
    assert 0.4 < np.mean(shares[np.arange(2000), labels] < 1) < 0.5  # the smallest boxes are empty


def test_a_target_lies_in_the_block_of_its_images_turn():
    images, targets = torch.rand(3000, 3, 4, 4), torch.rand(3000, 5) + 0.1
    turned, moved = rotate(images, targets, chance=0.3)
    blocks = moved.view(-1, 4, 5)
    turns = blocks.sum(2).argmax(1)
    assert torch.equal(blocks.sum(1), targets) and (blocks.sum(2) > 0).sum(1).eq(1).all()
    for image, found, turn in zip(images.numpy(), turned.numpy(), turns.tolist(), strict=True):
        assert np.array_equal(found, np.rot90(image, turn, (1, 2)))
    assert (turns.bincount() / 3000).tolist() == pytest.approx([0.7, 0.1, 0.1, 0.1], abs=0.025)


def prepared(**options):
    method = RotMix(backbone="narrow", backbone_args={"widths": [8]}, image_size=8, **options)
    method.prepare(ltood.LongTailData(train="digits:train", test="digits:test"))
    return method.eval()


@torch.no_grad()
def test_the_rotated_classes_compete_in_the_loss_with_their_classes_priors_and_are_no_logits():
    method = prepared(rotated=0, mixed=0, tau=0.5, augment=Augment(crop="none", flip=False, trivial=0))
    images, labels = torch.randint(256, (6, 3, 8, 8), dtype=torch.uint8), torch.arange(6)
    columns = method.classifier.head(method.classifier.embed(images)).numpy()
    weights = np.exp(columns) * np.tile(np.sqrt(method.counts), 4)
    expected = -np.log(weights[range(6), labels] / weights.sum(1)).mean()
    assert method.loss(Batch([images], labels, None, False)) == pytest.approx(expected, rel=1e-5)
    np.testing.assert_allclose(method(images).logits, columns[:, :7], atol=1e-6)


def test_mixing_ends(monkeypatch):
    method = prepared(mix_until=0.8)
    method.timetable = Timetable(method.stages(), steps=10)
    found = []
    for step in (7, 8):
        monkeypatch.setattr(RotMix, "global_step", step)
        found.append(method.is_mixing)
    assert found == [True, False]
