"""Detectors that are written outside ltood."""

import copy
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import ltood
from ltood import plugins
from ltood.detectors import (
    Detector,
    Training,
    check_detector,
    load_detector,
    open_sweep,
    parse_detectors,
    register_detector,
    registry,
    save_detector,
)

EXAMPLE = Path(__file__).parents[2] / "examples" / "plugin.py"
FEATURES = torch.rand(60, 8, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(60) % 3


class Norm(Detector):
    name = "norm"
    weight: float = 1.0

    def forward(self, features):
        return -self.weight * features.norm(dim=1)


def reloaded(detector, folder):
    save_detector(detector, folder / "d.safetensors", fitted_to="model-1")
    return load_detector(folder / "d.safetensors")


def test_the_example_is_a_whole_plugin_and_a_saved_one_never_imports_it(tmp_path):
    file = tmp_path / "my_detectors.py"
    file.write_text(EXAMPLE.read_text())
    module = plugins.import_file(file)
    check_detector("nearest_mean", order=1)
    assert "nearest_mean" in parse_detectors("all")
    assert open_sweep({"name": "nearest_mean"}) == {"order": (1, 2, 4)}
    assert open_sweep({"name": "nearest_mean", "order": 1}) == {}
    detector = ltood.create_detector("nearest_mean").fit([[0.0, 0], [2, 0], [9, 9]], [0, 0, 1])
    assert reloaded(detector, tmp_path).score([[4.0, 4]]).tolist() == [5]

    del registry._REGISTRY["nearest_mean"], sys.modules[module.__name__]
    with pytest.raises(ltood.InputError, match=r"--plugin FILE.*my_detectors\.py"):
        load_detector(tmp_path / "d.safetensors")
    assert module.__name__ not in sys.modules


def test_fields_a_dataclass_and_a_constructor_all_configure(tmp_path):
    @register_detector
    @dataclass
    class Decorated(Norm):
        name = "decorated"

    @register_detector
    class Annotated(Norm):
        name: str = "annotated"
        centre: torch.Tensor

    @register_detector
    class Constructed(Detector):
        name = "constructed"

        def __init__(self, weight: float = 1.0):
            super().__init__()
            self.minus_weight = -weight

        def forward(self, features):
            return self.minus_weight * features.norm(dim=1)

    for name in ("decorated", "annotated", "constructed"):
        detector = ltood.create_detector(name, weight=2).fit(FEATURES, LABELS, torch.ones(3, 8))
        for same in (reloaded(detector, tmp_path), copy.deepcopy(detector)):
            assert same.params == {"weight": 2.0}
            assert same.reads == ("features",)
            torch.testing.assert_close(same.score(FEATURES), -2 * FEATURES.norm(dim=1).double())
        with pytest.raises(AttributeError, match="cannot be changed"):
            detector.weight = 3
        with pytest.raises(ltood.InputError, match="weight must be float"):
            ltood.create_detector(name, weight="much")


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("gain", torch.ones(()))
        self.shift = 0


def test_all_kinds_of_state_survive_saving(tmp_path):
    @register_detector
    class Stateful(Detector):
        name = "stateful"

        def __init__(self, columns: tuple = (0, 1), k: int | None = None):
            super().__init__()
            self.columns = columns
            self.squash = lambda x: x.tanh()
            self.own = Gain()
            self.register_buffer("centre", None)
            self.register_buffer("noise", torch.rand(8), persistent=False)

        def learn(self, training):
            self.centre = training.features.mean(0)
            self.alias = self.centre
            self.own.gain = training.features.std()
            self.own.shift = np.float64(0.25)
            self.table = {0: (1.5, "a")}
            self.derived["k"] = 4
            self.layers = nn.Sequential(nn.Linear(8, 4, bias=False), nn.LayerNorm(4), nn.Dropout(), nn.Linear(4, 2))
            self.inner = ltood.create_detector("hpm").fit_on(training)

        def forward(self, features):
            mixed = self.layers(self.squash(features - self.alias + self.noise))[:, self.columns].sum(1)
            return mixed * self.own.gain + self.own.shift + self.table[0][0] * self.inner(features) / self.params["k"]

    detector = Stateful().fit(FEATURES, LABELS)
    loaded = reloaded(detector, tmp_path)
    assert loaded.fitted_to == "model-1"
    assert loaded.params == {"columns": (0, 1), "k": 4}
    torch.testing.assert_close(loaded.score(FEATURES), detector.score(FEATURES))
    assert loaded.fit(FEATURES, LABELS).fitted_to is None


@pytest.mark.parametrize("state", [np.zeros(3), [torch.zeros(3)], object(), Gain()], ids=lambda s: type(s).__name__)
def test_state_that_would_be_lost_is_refused(state, tmp_path):
    @register_detector
    class Lossy(Norm):
        def learn(self, training):
            self.kept = state

    with pytest.raises(ltood.InputError, match=f"cannot be saved: `kept` .* {type(state).__name__}"):
        reloaded(Lossy().fit(FEATURES), tmp_path)


def test_a_detector_cannot_lose_its_own_attribute_to_ltood():
    class Kernel(Norm):
        def learn(self, training):
            self.width = 0.5

    with pytest.raises(ltood.InputError, match="cannot set `width`"):
        Kernel().fit(FEATURES)


def test_a_second_fit_forgets_the_first():
    class Counting(Norm):
        def learn(self, training):
            self.fits = getattr(self, "fits", 0) + 1

    assert Counting().fit(FEATURES).fit(FEATURES).fits == 1


def test_a_detector_reads_any_output_by_name():
    class Attention(Detector):
        name = "attention"

        def learn(self, training):
            self.usual = training.output("attention").mean()

        def forward(self, attention):
            return attention.sum((1, 2)) - self.usual

    maps = torch.ones(60, 2, 2)
    detector = Attention().fit_on(Training({"features": FEATURES, "attention": maps}, LABELS))
    assert detector.score(FEATURES, attention=maps, midlevel="unread").tolist() == [3] * 60
    for call in (lambda: detector.score(FEATURES), lambda: Attention().fit(FEATURES)):
        with pytest.raises(ltood.NotApplicable, match="`attention` output"):
            call()
    with pytest.raises(ltood.InputError, match="59 rows"):
        detector.score(FEATURES, attention=maps[1:])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"name": "hpm"}, "taken by HPM"),
        ({"name": "My Score"}, "needs a `name`"),
        ({"name": "all"}, "needs a `name`"),
        ({"reads": "features"}, "as a tuple"),
        ({"sweep": {"k": (1, 2)}}, "no parameter"),
        ({"fit": lambda self, features: self}, "define `learn`"),
        ({"__annotations__": {"width": int}, "width": 3}, "ltood uses that name"),
    ],
)
def test_a_faulty_class_is_refused(body, message):
    with pytest.raises(ltood.InputError, match=message):
        register_detector(type("Faulty", (Norm,), body))


def test_a_class_can_be_registered_twice():
    assert register_detector(register_detector(Norm)) is Norm


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda self, features: features.norm(dim=1), "larger for more OOD"),
        (lambda self, features: features.mean() - features.norm(dim=1), "alone than in a batch"),
        (lambda self, features: -features.mul_(2).norm(dim=1), "in place"),
        (lambda self, features: torch.rand(len(features)), "second call"),
    ],
)
def test_check_detector_finds_faults(forward, message):
    check_detector(Norm)
    del registry._REGISTRY["norm"]
    with pytest.raises(AssertionError, match=message):
        check_detector(type("Faulty", (Norm,), {"forward": forward}))
