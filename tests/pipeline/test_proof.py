"""A run is finished only if its folder gives the reported answers. Every other test's run passes this proof too."""

import io
import textwrap
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from torch.nn import functional as F

import ltood
from ltood import methods
from ltood.features.cache import FeatureCache
from ltood.models.heads import HEADS
from tests.pipeline.digits import FROZEN, TRAINED, photos

pytestmark = pytest.mark.usefixtures("no_report")
METHODS = [kind for kind in vars(methods).values() if hasattr(kind, "loss") and hasattr(kind, "name")]

TRANSFORMER = {"backbone": "test_vit", "backbone_args": None, "pretrained": False, "image_size": 32, "least_epoch": 0}


class Cosine(ltood.LinearHead):
    def forward(self, features):
        return 16 * F.linear(F.normalize(features), F.normalize(self.linear.weight))

    def affine(self):
        return None, None


class SwapsItsHead(methods.PCERM):
    def build(self, counts):
        self.classifier.head = Cosine(self.classifier.head.width, len(counts))


class NamesItsHead(methods.PCERM):
    head = "cosine"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("digits")
    return {"train": photos(folder / "train"), "test": photos(folder / "test", (8,) * 4, 100), "aux": "photos:val"}


@pytest.fixture
def spoilt(monkeypatch):
    """Makes each stored model differ from the evaluated one, in the weights whose keys hold a given word."""
    from ltood.callbacks import evaluation
    from ltood.run import reopen

    def spoil(word):
        def write(content, path, real=evaluation.write_torch):
            weights = content["state_dict"]
            changed = {k: v + 0.2 * v.flip(0) for k, v in weights.items() if word in k and k.endswith("weight")}
            real(content | {"state_dict": weights | changed}, path)

        monkeypatch.setattr(evaluation, "write_torch", write)
        monkeypatch.setattr(reopen, "model_id", lambda model: type("Anything", (), {"__eq__": lambda *_: True})())

    return spoil


def test_the_methods_cover_every_head():
    assert {kind.head for kind in METHODS} == {
        name for name, kind in HEADS.items() if kind.__module__.startswith("ltood")
    }


@pytest.mark.parametrize("kind", METHODS)
def test_a_stored_head_that_differs_is_caught_for_every_method(kind, data, spoilt, tmp_path):
    spoilt("head.")
    model = {"class_path": kind, "init_args": TRANSFORMER} if kind is methods.Adapt else kind
    with pytest.raises(ltood.RunError, match=f"its stored head, a {HEADS[kind.head].__name__}, gives other logits"):
        ltood.train(TRAINED, {"model": model}, data=data, trainer={"max_epochs": 1}, output=tmp_path)
    assert not (tmp_path / "results.json").exists()


def as_source(kind, folder, place):
    files = sorted(folder.glob("*/*"))
    if kind == "list":
        (place / "a.txt").write_text("".join(f"{file} {'abcd'.index(file.parent.name)}\n" for file in files))
        return place / "a.txt"
    if kind == "table":
        (place / "a.csv").write_text("path,label\n" + "".join(f"{file},{file.parent.name}\n" for file in files))
        return place / "a.csv"
    if kind == "parquet":
        rows = [{"image": {"bytes": file.read_bytes(), "path": None}, "label": file.parent.name} for file in files]
        pq.write_table(pa.Table.from_pylist(rows), place / "a.parquet")
        return place / "a.parquet"
    pairs = [(Image.open(io.BytesIO(file.read_bytes())), "abcd".index(file.parent.name)) for file in files]
    return {"folder": folder, "standard": "digits:train", "dataset": torch.utils.data.Subset(pairs, range(len(pairs)))}[
        kind
    ]


@pytest.mark.parametrize("kind", ["folder", "list", "table", "parquet", "standard", "dataset"])
def test_a_stored_backbone_that_differs_is_caught_for_every_kind_of_source(kind, data, spoilt, tmp_path):
    options = {"data": {"train": as_source(kind, data["train"], tmp_path)}, "detectors": ["msp"]}
    assert ltood.train(*FROZEN, **options, output=tmp_path / "sound").results["accuracy"]["all"] > 50
    spoilt("backbone.")
    with pytest.raises(ltood.RunError, match=r"gives other features than were evaluated\. The backbone's output must"):
        ltood.train(*FROZEN, **options, output=tmp_path / "spoilt")


def test_a_head_that_would_reload_as_a_linear_one(data, tmp_path, monkeypatch):
    with pytest.raises(ltood.InputError, match=r"@ltood\.register_head on that class"):
        ltood.train(TRAINED, {"model": SwapsItsHead}, data=data, output=tmp_path / "a")
    monkeypatch.setattr("ltood.pipeline.checks.require_registered_head", lambda model: None)
    with pytest.raises(ltood.RunError, match="its stored head, a LinearHead, gives other logits"):
        ltood.train(TRAINED, {"model": SwapsItsHead}, data=data, output=tmp_path / "b")
    monkeypatch.setitem(HEADS, "cosine", Cosine)
    run = ltood.train(TRAINED, {"model": NamesItsHead}, data=data, detectors=["energy"], output=tmp_path / "c")
    assert type(ltood.Predictor(run).model.head) is Cosine


def test_a_stale_cache_is_caught_and_emptied(data, tmp_path, monkeypatch, embedded):
    def stale(self, keys, outputs, write=FeatureCache.write):
        write(self, keys, outputs | {"unwhitened": outputs["unwhitened"].flip(1)})

    with monkeypatch.context() as patch, pytest.raises(ltood.RunError, match=r"The feature cache .* was stale"):
        patch.setattr(FeatureCache, "write", stale)
        ltood.train(*FROZEN, data=data, output=tmp_path / "run")
    assert ltood.train(*FROZEN, data=data, output=tmp_path / "run").results["accuracy"]["all"] > 60


def test_a_head_that_was_not_fitted_to_these_labels_cannot_claim_their_cross_validation(data, tmp_path, monkeypatch):
    from ltood.methods import frozen

    def fit(train, *args, real=frozen.fit_top):
        return real(replace(train, labels=(train.labels + 1) % 4), *args)

    monkeypatch.setattr(frozen, "fit_top", fit)
    with pytest.raises(ltood.RunError, match="fitted to other features or labels"):
        ltood.train(*FROZEN, data={"train": data["train"]}, output=tmp_path)


def test_a_score_that_depends_on_its_batch_is_caught(data, tmp_path, monkeypatch):
    monkeypatch.setattr(type(ltood.create_detector("msp")), "forward", lambda self, logits: logits[:, 0].cumsum(0))
    with pytest.raises(ltood.RunError, match="the stored detector msp gives"):
        ltood.train(
            *FROZEN,
            data=data | {"test": "digits:test", "train": "digits:train"},
            detectors=["hpm", "msp"],
            output=tmp_path,
        )


PLUGIN = textwrap.dedent("""
    import ltood, torch
    from sklearn.neighbors import NearestNeighbors
    from torch.nn import functional as F

    class Pixels(torch.nn.Module):
        def forward(self, x):
            return x.flatten(1)

    @ltood.register_backbone
    def edited_pixels():
        return Pixels()

    class Edited(ltood.Method):
        name = "edited"
        def loss(self, batch):
            return F.cross_entropy(self.classifier.head(self.embed(batch)[0]) + 1.0 * self.log_prior, batch.labels)

    @ltood.register_detector
    class Length(ltood.Detector):
        name = "edited_length"
        def forward(self, logits):
            return -logits.norm(dim=1)

    @ltood.register_detector
    class Opaque(ltood.Detector):
        name = "edited_opaque"
        def learn(self, training):
            self.index = NearestNeighbors(n_neighbors=1).fit(training.features.numpy())
        def forward(self, features):
            return torch.from_numpy(self.index.kneighbors(features.numpy())[0][:, 0])
""")


@pytest.fixture
def plugin(tmp_path_factory, monkeypatch):
    """One file for all the tests, since a name can be registered from only one."""
    file = tmp_path_factory.getbasetemp() / "edited_plugin.py"

    def write(old="", new=""):
        assert old in PLUGIN
        file.write_text(PLUGIN.replace(old, new) + f"# {np.random.default_rng().random()}\n")
        return file

    return write


def test_an_edited_backbone_is_another_model_for_the_cache_and_for_predict(data, plugin, tmp_path, embedded):
    def train(name):
        embedded.clear()
        model = {"backbone": "edited_pixels", "backbone_args": None}
        run = ltood.train(*FROZEN, model=model, data=data, plugin=file, output=tmp_path / name)
        return run, sum(embedded)

    file = plugin()
    first, count = train("a")
    plugin("-logits.norm", "logits.norm")
    assert train("b")[1] == 0 and ltood.Predictor(first)
    plugin("x.flatten(1)", "x.transpose(2, 3).flatten(1)")
    second, again = train("c")
    assert again == count and second.results["recipe"] != first.results["recipe"]
    with pytest.raises(ltood.InputError, match="the code of edited_pixels, Pixels has been edited"):
        ltood.Predictor(first)


def test_an_edited_method_is_no_seed_and_no_finished_run_of_the_old_one(data, plugin, tmp_path):
    def train(name, **options):
        model = {"class_path": "edited_plugin.Edited"}
        return ltood.train(TRAINED, model=model, data=data, plugin=file, output=tmp_path / name, **options).results

    file = plugin()
    first = train("a")
    assert train("b", seed_everything=1)["recipe"] == first["recipe"] == train("a")["recipe"]
    plugin("1.0 * self", "-3.0 * self")
    assert train("c", seed_everything=2)["recipe"] != first["recipe"]
    with pytest.raises(ltood.InputError, match="code has changed since this run began"):
        train("a")


def test_an_edited_detector_loses_its_threshold_and_an_unsaved_one_is_not_the_default(data, plugin, tmp_path):
    from ltood import plugins

    run = ltood.train(
        *FROZEN, data=data, plugin=plugin(), detectors=["edited_opaque", "edited_length"], output=tmp_path
    )
    assert ltood.Predictor(run).label == "edited_length"
    plugins.import_file(plugin("-logits.norm", "logits.norm"))
    with pytest.raises(ltood.InputError, match="The code of edited_length has been edited"):
        ltood.Predictor(run)
