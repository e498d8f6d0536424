import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.v2 import functional as reference

import ltood
from ltood.data.images import ImageSet, Pixels
from ltood.data.loading.augment import TRIVIAL_OPERATIONS, Augment, recolour
from ltood.data.loading.loaders import Needs, TrainLoader
from ltood.data.loading.streaming import DownscaledImages
from ltood.data.sources.source import open_source
from tests.support import class_folders, noise

IMAGE = torch.from_numpy(np.array(noise(0, 32, 32))).permute(2, 0, 1)
NOTHING = {"crop": "none", "flip": False, "trivial": 0}


@pytest.mark.parametrize(
    "options", [{"crop": "pad"}, {"crop": "resized"}, {"trivial": 1}, {"jitter": 1}, {"cutout": 0.5}]
)
def test_each_image_of_a_batch_gets_its_own_draw(options):
    torch.manual_seed(0)
    out = Augment(**NOTHING | options).apply(IMAGE.expand(64, -1, -1, -1))
    assert len(out.flatten(1).unique(dim=0)) > 35
    assert out.min() >= 0 and out.max() <= 1 + 1e-6 and out.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(("padding", "mode"), [(None, "symmetric"), ("black", "constant")])
def test_crop_and_flip_give_exactly_the_padded_crops(padding, mode):
    torch.manual_seed(0)
    padded = np.pad(IMAGE.numpy(), ((0, 0), (4, 4), (4, 4)), mode)
    crops = [padded[:, y : y + 32, x : x + 32] for y in range(9) for x in range(9)]
    out = (Augment(trivial=0, padding=padding).apply(IMAGE.expand(2000, -1, -1, -1)) * 255).round().byte().numpy()
    assert {image.tobytes() for image in out} == {c[:, :, ::step].tobytes() for c in crops for step in (1, -1)}


def test_an_image_that_the_loader_cropped_is_only_flipped():
    torch.manual_seed(0)
    out = (Augment(trivial=0).apply(IMAGE.expand(32, -1, -1, -1), cropped=True) * 255).round().byte().numpy()
    assert {image.tobytes() for image in out} == {IMAGE.numpy()[:, :, ::step].tobytes() for step in (1, -1)}


@pytest.mark.parametrize(
    ("operation", "expected"),
    [
        ("identity", lambda x: x),
        ("brightness", lambda x: reference.adjust_brightness(x, 1.495)),
        ("saturation", lambda x: reference.adjust_saturation(x, 1.495)),
        ("contrast", lambda x: reference.adjust_contrast(x, 1.495)),
        ("sharpness", lambda x: reference.adjust_sharpness(x, 1.495)),
        ("posterize", lambda x: reference.posterize(x, 5)),
        ("solarize", lambda x: reference.solarize(x, 127.5)),
        ("autocontrast", reference.autocontrast),
    ],
)
def test_colour_operations_match_torchvision(operation, expected):
    image = IMAGE // 2 + 40
    levels = {name: torch.full((1, 1, 1), 0.5 * (name == operation)) for name in TRIVIAL_OPERATIONS}
    difference = recolour(image[None] / 255, levels)[0] * 255 - expected(image)
    assert (
        difference[:, 1:-1, 1:-1].abs().max() < 1.6
    )  # torchvision rounds to 8 bits, and leaves the border unsharpened


def numbered(count):
    array = np.arange(count, dtype=np.uint8)[:, None, None, None].repeat(8, 1).repeat(8, 2).repeat(3, 3)
    return ImageSet.whole(Pixels("numbered", array), np.arange(count))


def seen(position, **options):
    loader = TrainLoader(numbered(53), numbered(7), ltood.Preprocessing(8), 12, lambda: position, **options)
    batches = list(loader)
    assert all(torch.equal(batch.views[0][:, 0, 0, 0].long(), batch.labels) for batch in batches)
    return [batch.labels.tolist() for batch in batches], batches


def test_the_order_is_a_function_of_seed_and_epoch_and_the_batch_is_global():
    whole = seen((3, 0))[0]
    assert len(whole) == 4 and len({label for batch in whole for label in batch}) == 48
    assert whole != seen((4, 0))[0] and whole != seen((3, 0), seed=1)[0]
    assert seen((3, 2))[0] == whole[2:]
    shares = [seen((3, 0), rank=rank, world=3)[0] for rank in range(3)]
    assert [[label for share in step for label in share] for step in zip(*shares, strict=True)] == whole


def test_a_step_gets_the_views_and_outliers_that_it_needs():
    batches = seen((0, 0), needs=lambda epoch, batch: Needs(2, 2) if batch < 3 else Needs())[1]
    assert [len(batch.views) for batch in batches] == [2, 2, 2, 1]
    assert len(batches[0].aux) == 24 and batches[3].aux is None


def test_batches_by_class_show_each_class_equally_often_on_any_number_of_devices():
    labels = np.random.default_rng(0).permutation(np.repeat([0, 2, 3], [56, 3, 1]))
    images = ImageSet.whole(numbered(60).store, labels)

    def drawn(first=0, **options):
        place, needs = (lambda: (0, first)), (lambda *_: Needs(by_class=True))
        batches = list(TrainLoader(images, None, ltood.Preprocessing(8), 12, place, needs, **options))
        assert all(np.array_equal(labels[batch.views[0][:, 0, 0, 0].numpy()], batch.labels) for batch in batches)
        return np.stack([batch.views[0][:, 0, 0, 0] for batch in batches])

    whole = drawn()
    assert np.bincount(labels[whole].ravel()).tolist() == [20, 0, 20, 20]
    assert set(np.flatnonzero(labels)) < set(whole.ravel()) and len(np.unique(whole)) > 15
    assert np.array_equal(drawn(first=2), whole[2:])
    assert np.array_equal(np.hstack([drawn(rank=rank, world=2) for rank in range(2)]), whole)


@pytest.fixture
def large(tmp_path):
    return open_source(class_folders(tmp_path, {"a": 5, "b": 3}, shape=(300, 400), suffix=".jpg"), "", tmp_path, True)


def test_the_cache_is_bounded_and_changes_no_pixel(large, tmp_path):
    cache = DownscaledImages(large, 80, max_bytes=125_000)
    first = [np.asarray(cache[i]) for i in range(8)]
    assert first[0].shape == (80, 107, 3) and cache.file.seek(0, 2) <= 125_000
    assert all(np.array_equal(cache[i], first[i]) for i in range(8))
    by_pillow = large.open(0, 80).resize((107, 80), Image.Resampling.BILINEAR)
    assert np.abs(first[0].astype(int) - by_pillow).max() <= 1
    for file in tmp_path.glob("*/*.jpg"):
        file.unlink()
    assert np.array_equal(cache[2], first[2])
    with pytest.raises(ltood.InputError, match=r"3\.jpg"):
        cache[3]


def test_crops_on_the_device_show_the_boxes_that_streaming_cuts(tmp_path, monkeypatch, capsys):
    for seed, size in enumerate([(400, 300), (150, 330), (60, 50), (500, 120)]):
        (tmp_path / "a").mkdir(exist_ok=True)
        noise(seed, 5, 6).resize(size, Image.Resampling.BICUBIC).save(tmp_path / f"a/{seed}.png")
    images = open_source(tmp_path, "", tmp_path, True)

    def views(**options):
        loader = TrainLoader(
            images, images, ltood.Preprocessing(72, 80), 2, lambda: (0, 0), lambda *_: Needs(2, 1), **options
        )
        return torch.cat([torch.cat([*batch.views, batch.aux]) for batch in loader]).float()

    streamed = views()
    gaps = (views(on_device=True, workers=1) - streamed).abs().mean((1, 2, 3))
    assert 0 < gaps.max() < 2 and (streamed[:2] - streamed[2:4]).abs().mean() > 10
    monkeypatch.setattr("ltood.data.loading.loaders.free_memory", lambda device: 1000)
    assert torch.equal(views(on_device=True), streamed) and "stream from disk" in capsys.readouterr().err


def test_streamed_batches_depend_on_neither_workers_nor_cache(large, tmp_path):
    def loader(**options):
        return TrainLoader(large, None, ltood.Preprocessing(72, 80), 2, lambda: (0, 0), lambda *_: Needs(2), **options)

    cached = loader(workers=2, cache_bytes=1e7)
    expected = [batch.views for batch in loader()]
    torch.testing.assert_close([batch.views for batch in cached], expected)
    assert not torch.equal(*expected[0]) and expected[0][0].shape == (2, 3, 72, 72)
    for file in tmp_path.glob("*/*.jpg"):
        file.unlink()
    torch.testing.assert_close([batch.views for batch in cached], expected)  # the workers filled one shared cache
    with pytest.raises(ltood.InputError, match=r"^\S+\.jpg: No such file"):
        list(loader(workers=2))
