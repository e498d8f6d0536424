"""Every registered detector, through the same checks."""

import json

import numpy as np
import pytest
import torch

import ltood
from ltood.detectors import ImageDetector, Training, check_detector, load_detector, parse_detectors, save_detector
from tests.support import REFERENCE

EXPECTED = json.loads((REFERENCE / "detectors" / "expected.json").read_text())
EXPECTED |= json.loads((REFERENCE / "detectors" / "pytorch_ood.json").read_text())["on_the_bank"]
BANK = {key: torch.from_numpy(value) for key, value in np.load(REFERENCE / "detectors" / "bank.npz").items()}
ON_FEATURES = [name for name in ltood.list_detectors() if not isinstance(ltood.create_detector(name), ImageDetector)]
QUICK = {"corp": {"n_features": 256}, "weiper": {"copies": 5}}


def fit(name, features=BANK["train_features"], labels=BANK["train_labels"], weight=BANK["weight"], **params):
    detector = ltood.create_detector(name, **QUICK.get(name, {}) | params)
    return detector.fit(features, labels, weight=weight, bias=BANK["bias"], midlevel=features[:, :16])


def score(detector, features=BANK["query_features"]):
    return detector.score(features, midlevel=features[:, :16])


def test_the_registry_has_every_detector_that_the_papers_name():
    by_formula = {"odin", "gram", "nci", "relation", "weiper", "adascale", "nac", "class_energy"}
    our_own = {"fusion", "encore_centred", "guarded_msp", "hpm_ratio", "relation_balanced"}
    assert set(ltood.list_detectors()) == {*EXPECTED, *by_formula, *our_own}


@pytest.mark.parametrize("name", EXPECTED)
def test_scores_match_the_reference(name):
    found = score(fit(name, **EXPECTED[name]["params"]))
    np.testing.assert_allclose(found, EXPECTED[name]["scores"], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ON_FEATURES)
def test_larger_means_more_ood(name):
    """Queries 0 to 31 are ID, of class i mod 10. The tail's are left out: some detectors do take them for OOD."""
    scores = score(fit(name))
    assert ltood.ood_metrics(scores[:32][torch.arange(32) % 10 < 4], scores[32:])["auroc"] > 55


@pytest.mark.parametrize("name", [*ON_FEATURES, "native"])
def test_built_in_detectors_pass_the_checks_for_plugins(name):
    check_detector(name, **QUICK.get(name, {}))


def test_sharing_a_training_moves_no_score():
    features = BANK["train_features"]
    outputs = {"features": features, "midlevel": features[:, :16]}
    training = Training(outputs, BANK["train_labels"], BANK["weight"], BANK["bias"])
    for name in ON_FEATURES * 2:
        shared = ltood.create_detector(name, **QUICK.get(name, {})).fit_on(training)
        assert torch.equal(score(shared), score(fit(name))), name


@pytest.mark.parametrize("name", ON_FEATURES)
def test_contract(name, tmp_path):
    features, queries = BANK["train_features"].clone(), BANK["query_features"].clone()
    detector = fit(name, features)
    scores = score(detector, queries)
    assert scores.shape == (64,) and scores.dtype == torch.float64
    assert torch.equal(features, BANK["train_features"]) and torch.equal(queries, BANK["query_features"])

    save_detector(detector, tmp_path / "d.safetensors")
    loaded = load_detector(tmp_path / "d.safetensors")
    assert loaded.params == detector.params
    close = {"rtol": 1e-4, "atol": 1e-5}
    torch.testing.assert_close(score(loaded), scores, **close)

    torch.testing.assert_close(torch.cat([score(detector, row[None]) for row in queries]), scores, **close)
    torch.testing.assert_close(score(detector, queries.repeat(40, 1))[-64:], scores, **close)  # over a chunk's end
    torch.testing.assert_close(score(detector, queries.double().numpy()), scores)
    torch.testing.assert_close(score(detector, queries.half()), score(detector, queries.half().float()))
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(score(detector), scores)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", ON_FEATURES)
def test_gpu_agrees_with_cpu(name):
    on_gpu = score(fit(name, BANK["train_features"].cuda()), BANK["query_features"].cuda())
    assert on_gpu.is_cuda
    torch.testing.assert_close(on_gpu.cpu(), score(fit(name)), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", ON_FEATURES)
def test_no_tensor_is_made_off_the_features_device(name):
    """With another default device, a tensor made without naming its device would clash, as it would on a GPU."""
    expected = score(fit(name))
    with torch.device("meta"):
        found = score(fit(name))
    torch.testing.assert_close(found, expected)


def hard_case(kind):
    features, labels, queries = BANK["train_features"].clone(), BANK["train_labels"], BANK["query_features"].clone()
    first_of_class = torch.tensor([(labels[:i] == label).sum() for i, label in enumerate(labels)])
    kept = {"one image": (labels != 9) | (first_of_class == 0), "no image": labels != 4, "few": first_of_class < 2}
    if kind == "dead":
        features[:, :6] = 0
    if kind == "zero":
        features[0] = queries[0] = 0
    if kind == "signed":
        features, queries = features - features.mean(), queries - features.mean()
    rows = kept.get(kind, slice(None))
    return features[rows], labels[rows], queries


REFUSALS = {
    "one image": {"openmax"},
    "no image": {"openmax"},
    "few": {"openmax"},
    "signed": set(),
    "dead": set(),
    "zero": set(),
}


@pytest.mark.parametrize("kind", REFUSALS)
@pytest.mark.parametrize("name", ON_FEATURES)
def test_long_tails_give_scores_or_a_reason(name, kind):
    features, labels, queries = hard_case(kind)
    if name in REFUSALS[kind]:
        with pytest.raises(ltood.NotApplicable, match="correctly classified"):
            fit(name, features, labels)
    else:
        scores = score(fit(name, features, labels), queries)
        assert scores.isfinite().all() and len(scores.unique()) > 50


@pytest.mark.parametrize("kind", REFUSALS)
@pytest.mark.parametrize("name", ["mahalanobis", "hc_md", "rp_md", "hpm"])
def test_the_papers_four_match_dense_inverses_on_hard_cases(name, kind):
    features, labels, queries = (part.numpy() for part in hard_case(kind))
    found = ltood.create_detector(name, ridge=0.01).fit(features, labels).score(queries)
    v, q = features.astype(float), queries.astype(float)
    if name in ("hc_md", "hpm"):
        v, q = (x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-30) for x in (v, q))
    members = [v[labels == c] for c in np.unique(labels)]
    scatters = [(m - m.mean(0)).T @ (m - m.mean(0)) for m in members]
    distances = []
    for m, own in zip(members, scatters, strict=True):
        s = sum(scatters) / (len(v) - len(members)) if name in ("rp_md", "hpm") else own / max(len(m) - 1, 1)
        distances.append(np.einsum("nd,de,ne->n", q - m.mean(0), np.linalg.inv(s + 0.01 * np.eye(32)), q - m.mean(0)))
    np.testing.assert_allclose(found, np.min(distances, 0), rtol=1e-6)


@pytest.mark.parametrize("name", ["mahalanobis", "hc_md", "rp_md", "hpm", "encore", "knn"])
def test_defaults_hold_at_any_feature_scale(name):
    scaled = score(fit(name, BANK["train_features"] * 1000), BANK["query_features"] * 1000)
    torch.testing.assert_close(scaled, score(fit(name)), rtol=1e-4, atol=1e-4)


def test_knn_looks_no_further_than_the_smallest_class():
    assert fit("knn").params["k"] == 3
    assert fit("knn", *hard_case("one image")[:2]).params["k"] == 1


def test_nci_follows_its_formula():
    h, mean = BANK["query_features"].double(), BANK["train_features"].double().mean(0)
    w = BANK["weight"].double()[(h @ BANK["weight"].double().T + BANK["bias"]).argmax(1)]
    expected = -((w * (h - mean)).sum(1) / (h - mean).norm(dim=1) + 0.01 * h.abs().sum(1))
    torch.testing.assert_close(score(fit("nci", alpha=0.01)), expected, rtol=1e-5, atol=1e-5)


def test_confident_images_do_not_tie():
    logits = torch.tensor([[20.0, 0, 0], [21.0, 0, 0], [50.0, 0, 0]])
    msp, gen = (ltood.create_detector(n).fit(logits, weight=torch.eye(3)).score(logits) for n in ("msp", "gen"))
    assert msp[0] > msp[1]
    assert gen[0] == pytest.approx(0.416, abs=1e-3)
    assert gen[2] == pytest.approx(np.exp(-5) * (2 + 2**0.1))


@pytest.mark.parametrize(
    ("name", "params", "message"),
    [
        ("knn", {"k": 1000}, "585 training images"),
        ("vim", {"dim": 32}, "span only 32"),
        ("neco", {"dim": 32}, "whole space"),
        ("ash_s", {"percentile": 99.9}, "keeps none"),
        ("odin", {}, "needs the network"),
        ("fdbd", {"weight": BANK["weight"][[0] * 10]}, "equal weights"),
    ],
)
def test_refusals_say_why(name, params, message):
    with pytest.raises(ltood.NotApplicable, match=message):
        fit(name, **params)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (["enrgy"], "Did you mean 'energy'"),
        ([{"name": "hpm", "rigde": 1}], "Did you mean 'ridge'"),
        ([{"name": "knn", "k": 2.5}], "k must be int"),
        ([{"name": "hpm", "ridge": -1}], "negative"),
        (["hpm", {"name": "hpm", "ridge": 1}], "listed twice"),
        ([{"name": "knn", "label": "hpm"}], "another detector's name"),
        ([{"name": "knn", "label": "../k"}], "may hold"),
        ([], "No detector"),
    ],
)
def test_bad_choices_are_refused(config, message):
    with pytest.raises(ltood.InputError, match=message):
        parse_detectors(config)


def test_nan_features_are_refused():
    bad = BANK["query_features"].clone()
    bad[3, 3] = torch.nan
    with pytest.raises(ltood.InputError, match="NaN"):
        score(fit("hpm"), bad)


def test_guarded_msp_is_msps_log_odds_until_an_image_is_far_from_every_class():
    queries = torch.cat([BANK["query_features"], -BANK["query_features"][:8]])
    confidence, log_hpm = -score(fit("msp"), queries), score(fit("hpm"), queries).log()
    alarm = score(fit("guarded_msp"), queries) - ((1 - confidence) / confidence).log()
    is_far = alarm > 0.01
    assert is_far[-8:].all() and alarm[:32].abs().max() < 0.01 and log_hpm[is_far].min() > log_hpm[~is_far].max()
    assert np.corrcoef(alarm[is_far], log_hpm[is_far])[0, 1] == pytest.approx(1)
