import json

import pytest
import torch

import ltood
from ltood.data.sources.standard import read_standard
from ltood.detectors import load_detector, save_detector
from ltood.detectors.scores.layers import gram_rows
from tests.detectors.pytorch_ood_values import small_network
from tests.support import REFERENCE


@pytest.fixture(scope="module")
def parts(run):
    model = ltood.load_classifier(run)
    train, test = (read_standard("digits", split, run) for split in ("train", "test"))

    def pixels(images):
        crops = [torch.tensor(model.preprocessing.crop(images.open(i))) for i in range(len(images))]
        return torch.stack(crops).permute(0, 3, 1, 2)

    return model, pixels(train).split(256), torch.from_numpy(train.labels), pixels(test)[:64]


@pytest.mark.parametrize("name", ["odin", "gram", "adascale", "nac"])
def test_contract(parts, name, tmp_path):
    model, train, labels, images = parts
    detector = ltood.create_detector(name).fit_images(model, train, labels)
    with torch.inference_mode():  # as under Lightning's defaults
        scores = detector.score_images(model, images.clone())
    assert scores.dtype == torch.float64
    assert ltood.ood_metrics(scores, detector.score_images(model, images // 4 + 96))["auroc"] > 80
    save_detector(detector, tmp_path / "d")
    alone = [load_detector(tmp_path / "d").score_images(model, image[None]) for image in images[:4]]
    torch.testing.assert_close(torch.cat(alone), scores[:4], rtol=1e-2, atol=1e-3)


def test_odin_follows_its_formula(parts):
    model, _, _, images = parts
    x = ((images / 255 - model.mean) / model.std).requires_grad_()
    logits = model.head(model.backbone(x))
    [gradient] = torch.autograd.grad(torch.nn.functional.cross_entropy(logits / 10, logits.argmax(1)), x)
    moved = model.head(model.backbone(x - 0.01 * gradient.sign() / model.std)).detach().double()
    found = ltood.create_detector("odin", temperature=10, eps=0.01).score_images(model, images)
    torch.testing.assert_close(found, -(moved / 10).softmax(1).amax(1), rtol=1e-3, atol=0)
    plain = ltood.create_detector("odin", temperature=1, eps=0).score_images(model, images)
    torch.testing.assert_close(plain, -logits.detach().double().softmax(1).amax(1), rtol=1e-5, atol=0)


def test_gram_rows_follow_their_formula_without_overflow():
    maps = torch.randn(3, 5, 4, 4, generator=torch.Generator().manual_seed(0)) * 1e5
    f = maps.double().flatten(2)
    sums = [(f**r @ (f**r).mT).sum(2) for r in range(1, 6)]
    expected = torch.cat([s.sign() * s.abs() ** (1 / r) for r, s in enumerate(sums, 1)], 1)
    torch.testing.assert_close(gram_rows(maps, 5).double(), expected, rtol=1e-3, atol=0)


def test_gram_finds_no_deviation_in_the_images_that_set_its_bounds(parts):
    model, train, labels, _ = parts
    scores = ltood.create_detector("gram").fit_images(model, train, labels).score_images(model, train[0])
    assert 0.7 < (scores == 0).float().mean() < 0.95  # a tenth is held out, and some are misclassified


def test_nac_matches_pytorch_ood():
    model, train, images = small_network()
    expected = json.loads((REFERENCE / "detectors" / "pytorch_ood.json").read_text())["on_the_small_network"]["nac"]
    with torch.inference_mode():
        detector = ltood.create_detector("nac", **expected["params"]).fit_images(
            model, train.split(50), torch.arange(120) % 3
        )
    assert detector.score_images(model, images).tolist() == pytest.approx(expected["scores"], abs=1e-5)


def test_adascale_follows_its_formula():
    model, train, images = small_network()

    def one_image(image):
        x = ((image[None] / 255 - model.mean) / model.std).requires_grad_()
        h = model.backbone(x)[0]
        [gradient] = torch.autograd.grad(model.head(h).max(), x)
        quiet = gradient.abs() <= gradient.abs().flatten().sort().values[8]  # 9 of 192
        moved = model.backbone(x + 0.5 * gradient.sign() * quiet)[0]
        order = h.argsort(descending=True)
        return h.detach(), (moved[order[:2]].sum() + 10 * (h - moved)[order[0]].abs()).item()

    reference = torch.tensor([one_image(image)[1] for image in train])
    expected = []
    for h, q in map(one_image, images):
        percentile = 95 - 35 * (reference <= q).double().mean().item()
        ratio = h.sum() / h.topk(40 - round(40 * percentile / 100)).values.sum()
        expected.append(-model.head(h * ratio.exp()).logsumexp(0).item())
    detector = ltood.create_detector("adascale", low=60, high=95).fit_images(model, [train], torch.arange(120) % 3)
    assert detector.score_images(model, images).tolist() == pytest.approx(expected, rel=1e-4)
