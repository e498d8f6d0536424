"""A detector cannot change another's inputs, by any route."""

import copy

import pytest
import torch

import ltood
from ltood.detectors import Detector, ImageDetector, Training
from ltood.detectors.scores.mahalanobis import HPM
from ltood.detectors.scores.perturbation import ODIN
from tests.detectors.pytorch_ood_values import small_network

ROUTES = {
    "operation": lambda tensor: tensor.zero_(),
    "numpy": lambda tensor: tensor.detach().numpy().fill(0),
    "data": lambda tensor: tensor.data.zero_(),
}
FEATURES = torch.rand(60, 8, generator=torch.Generator().manual_seed(0))


def shared_training():
    outputs = {"features": FEATURES.clone(), "logits": FEATURES[:, :3].clone(), "midlevel": FEATURES.numpy() + 1}
    return Training(outputs, torch.arange(60) % 3, FEATURES[:3].clone(), torch.ones(3))


def contents(training):
    statistics = training.statistics(on_sphere=True)
    return [
        *(training.mean, training.covariance, *training.spectrum, *statistics.pooled_spectrum),
        *(statistics.means, statistics.counts, statistics.index, statistics.features),
        *(training.features, training.logits, training.output("midlevel"), training.labels, *training.head),
    ]


@pytest.mark.parametrize("route", ROUTES)
def test_learn_changes_only_its_own_copy(route):
    class Careless(Detector):
        name = "careless"

        def learn(self, training):
            assert all(map(torch.equal, contents(training), contents(shared_training())))
            for tensor in contents(training):
                ROUTES[route](tensor)
            assert not training.features.any() and not training.logits.any()

    training = shared_training()
    before = [tensor.clone() for tensor in contents(training)]
    Careless().fit_on(training)
    assert all(map(torch.equal, contents(training), before))


@pytest.mark.parametrize("route", ROUTES)
def test_forward_changes_only_its_own_copies(route):
    def forward(self, features, logits):
        score = logits.sum(1)
        ROUTES[route](features), ROUTES[route](logits)
        return score

    mixin = type("Mixin", (), {"forward": forward})
    for kind in (
        type("Plain", (Detector,), {"name": "plain", "forward": forward}),
        type("Mixed", (mixin, Detector), {"name": "mixed", "reads": ("features", "logits")}),
    ):
        detector = kind().fit(FEATURES)
        features, logits = FEATURES.clone(), FEATURES[:, :3].clone()
        for found in (detector.score(features, logits=logits), detector(features=features, logits=logits)):
            assert torch.equal(found.float(), FEATURES[:, :3].sum(1))
        assert torch.equal(features, FEATURES) and torch.equal(logits, FEATURES[:, :3])


def test_a_subclass_of_a_built_in_detector_is_isolated_in_the_methods_that_it_inherits():
    class Centred(HPM):
        def _mapped(self, features):
            return features.sub_(0.5).double()

    features = FEATURES.clone()
    Centred().fit_on(shared_training()).score(features)
    assert torch.equal(features, FEATURES)


def test_isolation_keeps_the_order_of_inheritance():
    class First(HPM):
        pass

    class Second(HPM):
        def forward(self, features):
            return -super().forward(features)

    class Both(First, Second):
        pass

    training = shared_training()
    assert torch.equal(Both().fit_on(training).score(FEATURES), -HPM().fit_on(training).score(FEATURES))


def test_built_in_detectors_share_the_statistics():
    training = shared_training()
    assert ltood.create_detector("rmds").fit_on(training).mean is training.mean


def test_an_exported_detector_cannot_change_the_class():
    class Flipping(Detector):
        def forward(self, logits):
            return logits.neg_().amin(1)

    class Deciding(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.detector = Flipping()

        def forward(self, x):
            logits = 2 * x
            return self.detector(logits=logits), logits.argmax(1)

    score, label = torch.export.export(Deciding(), (FEATURES,)).module()(FEATURES)
    assert torch.equal(label, FEATURES.argmax(1)) and torch.equal(score, -2 * FEATURES.amax(1))


@pytest.mark.parametrize("route", ROUTES)
def test_an_image_detector_changes_only_its_own_model_and_images(route):
    def spoil(model, *tensors):
        model.train().requires_grad_(False).head.register_forward_hook(lambda *arguments: 0)
        for tensor in (*model.parameters(), *model.buffers(), *tensors):
            ROUTES[route](tensor)

    class Careless(ImageDetector):
        def learn_images(self, model, batches, labels):
            spoil(model, labels, *batches)

        def score_images(self, model, images):
            score = model(images).logits[:, 0].detach()
            spoil(model, images)
            return score

    model, train, images = small_network()
    labels = torch.arange(120) % 3
    before = copy.deepcopy([train, images, labels, model(images).logits.detach()])
    for batches in (train.split(50), iter(train.split(50))):
        found = Careless().fit_images(model, batches, labels).score_images(model, images)
        assert torch.equal(found, before[3][:, 0])
    assert all(map(torch.equal, [train, images, labels, model(images).logits], before))
    assert not model.training and all(parameter.requires_grad for parameter in model.parameters())


def test_gradients_pass_through_the_copy_of_a_model_in_inference_mode():
    class Mine(ODIN):
        pass

    model, _, images = small_network()
    with torch.inference_mode():
        assert torch.equal(Mine().score_images(model, images), ODIN().score_images(model, images))


@pytest.mark.parametrize("name", ["odin", "gram", "adascale", "nac"])
def test_built_in_image_detectors_change_nothing(name):
    model, train, images = small_network()
    labels = torch.arange(120) % 3
    shared = [train, images, labels, *model.parameters(), *model.buffers()]
    before = copy.deepcopy(shared)
    ltood.create_detector(name).fit_images(model, train.split(50), labels).score_images(model, images)
    assert all(map(torch.equal, shared, before))
    assert not model.training and all(parameter.grad is None for parameter in model.parameters())
