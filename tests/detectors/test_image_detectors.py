import pytest
import torch

import ltood
from ltood.detectors.gram import gram_rows
from ltood.evaluation.extraction import Network


@pytest.fixture(scope="module")
def parts(run):
    model, data = ltood.load_classifier(run), ltood.LongTailData(train="digits:train", test="digits:test")
    data.load()
    train, test = (list(Network(model).batches(images, "")) for images in (data.train, data.test))
    return model, train, torch.from_numpy(data.train.labels), test[0][:64]


@pytest.mark.parametrize("name", ["odin", "gram"])
def test_contract(parts, name, tmp_path):
    model, train, labels, images = parts
    detector = ltood.create_detector(name).fit_images(model, train, labels)
    with torch.inference_mode():  # as under Lightning's defaults
        scores = detector.score_images(model, images.clone())
    assert scores.dtype == torch.float64
    assert ltood.ood_metrics(scores, detector.score_images(model, images // 4 + 96))["auroc"] > 80
    ltood.save_detector(detector, tmp_path / "d")
    alone = [ltood.load_detector(tmp_path / "d").score_images(model, image[None]) for image in images[:4]]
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
