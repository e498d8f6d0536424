"""Detectors with no peer to compare with, against their formulas written out in NumPy."""

import numpy as np
import pytest
import torch
from scipy.ndimage import uniform_filter1d
from scipy.special import logsumexp, softmax
from scipy.stats import entropy

import ltood
from ltood.detectors import left_out, linalg, training
from ltood.detectors.scores import blends, neighbours
from tests.support import REFERENCE

BANK = np.load(REFERENCE / "detectors" / "bank.npz")
TRAIN, QUERIES, W, B = (BANK[key].astype(float) for key in ("train_features", "query_features", "weight", "bias"))
LABELS = BANK["train_labels"]


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def fitted(name, rows=slice(None), **params):
    return ltood.create_detector(name, **params).fit(TRAIN[rows], LABELS[rows], W, B, midlevel=TRAIN[rows, :16])


def first_of_each_class(count):
    return np.concatenate([np.flatnonzero(label == LABELS)[:count] for label in range(10)])


def test_class_energy():
    totals = sum(np.exp(TRAIN[label == LABELS] @ W.T + B).mean(0) for label in range(10))
    expected = -np.log((np.exp(QUERIES @ W.T + B) / totals).sum(1))
    np.testing.assert_allclose(fitted("class_energy").score(QUERIES), expected, atol=1e-4)


@pytest.mark.parametrize("per_class", [2, 12])  # fewer images than dimensions, and more
def test_fusion(per_class):
    rows = first_of_each_class(per_class)
    train, labels, count = TRAIN[rows], LABELS[rows], len(rows)
    queries = np.concatenate([QUERIES, -QUERIES[:8]])  # some are far enough for the alarm

    def geometry(width, relative_ridge):
        """Distances and cosines to the class means: of each training image by a fit to the others, then of queries."""
        z = unit(np.concatenate([train, queries])[:, :width])

        def fit(kept):
            means = np.stack([z[:count][kept & (labels == label)].mean(0) for label in range(10)])
            residuals = (z[:count] - means[labels])[kept]
            return means, residuals.T @ residuals / (count - 10)

        means, covariance = fit(np.ones(count, bool))
        origin = means.mean(0)
        ridge = relative_ridge * np.trace(covariance) / width
        distances, cosines = [], []
        for i, point in enumerate(z):
            means, covariance = fit(np.arange(count) != i)
            root = np.linalg.cholesky(np.linalg.inv(covariance + ridge * np.eye(width)))
            distances.append(np.square((point - means) @ root).sum(1))
            cosines.append(unit((means - origin) @ root) @ unit((point - origin) @ root))
        return np.array(distances), np.array(cosines)

    def std(values):
        return (values - values[:count].mean()) / values[:count].std(ddof=1)

    (distances, cosines), (mid_distances, _) = geometry(32, 1), geometry(16, 0.01)
    logits = np.concatenate([train, queries]) @ W.T + B
    blend = std(np.log(distances.min(1))) + 0.3 * std(-logsumexp(logits, 1)) + std(np.log(1 - cosines.max(1)))
    middle = std(np.log(mid_distances.min(1)))
    members = [middle[:count][labels == label] for label in range(10)]
    mean = np.array([m.sum() / (len(m) + 20) for m in members])
    variance = np.array([(np.square(m - mu).sum() + 20) / (len(m) + 20) for m, mu in zip(members, mean, strict=True)])
    guesses = logits.argmax(1), distances.argmin(1), mid_distances.argmin(1)
    alarm = np.maximum(np.mean([(middle - mean[g]) / np.sqrt(variance[g]) for g in guesses], 0) - 0.75, 0)[count:]
    assert 0 < (alarm > 0).sum() < len(queries)
    found = fitted("fusion", rows).score(queries, midlevel=queries[:, :16])
    np.testing.assert_allclose(found, std(blend)[count:] + alarm, rtol=1e-5, atol=1e-5)


def test_fusion_does_not_shut_out_a_class_that_is_unusual_in_the_middle():
    rng = np.random.default_rng(0)
    labels = np.tile(np.arange(40), 200)
    means = 3 * rng.normal(size=(40, 24))
    features = means[labels] + rng.normal(size=(8000, 24))
    midlevel = 9 + means[labels] + np.where(labels == 7, 2, 1)[:, None] * rng.normal(size=(8000, 24))

    def rejected(**params):
        detector = ltood.create_detector("fusion", **params)
        detector.fit(features[:4000], labels[:4000], unit(means), midlevel=midlevel[:4000])
        scores = detector.score(features[4000:], midlevel=midlevel[4000:]).numpy()
        return np.mean(scores[labels[4000:] == 7] > np.quantile(scores, 0.95))

    assert rejected(by_class=False) > 0.5
    assert rejected() < 0.2


def test_encore_centred():
    directions = np.linalg.svd(TRAIN, full_matrices=False)[2][:12].T
    kappa = np.exp(3 * np.linalg.norm(unit(QUERIES) @ directions, axis=1, keepdims=True))
    expected = -logsumexp(kappa * unit(QUERIES - TRAIN.mean(0)) @ unit(W - W.mean(0)).T, 1)
    np.testing.assert_allclose(fitted("encore_centred", dim=12).score(QUERIES), expected, rtol=1e-6)


@pytest.mark.parametrize("name", ["encore", "encore_centred"])
def test_encore_keeps_a_direction_for_each_class(name):
    assert fitted(name, variance_ratio=0.1).params["dim"] == 10
    assert fitted(name, variance_ratio=0.99).params["dim"] > 10
    assert fitted(name, first_of_each_class(1)[:5], variance_ratio=0.1).params["dim"] <= 5  # no more than the rank


@pytest.mark.parametrize(("classes", "divisor"), [(2, 1), (3, 2), (4, 2), (10, 5)])
def test_hpm_ratio(classes, divisor):
    rows = classes > LABELS
    z, labels = unit(TRAIN[rows]), LABELS[rows]
    means = np.stack([z[labels == label].mean(0) for label in range(classes)])
    covariance = (z - means[labels]).T @ (z - means[labels]) / (len(z) - classes)
    gaps = unit(QUERIES)[:, None] - means
    distances = np.sort(np.einsum("nkd,de,nke->nk", gaps, np.linalg.inv(covariance + 0.01 * np.eye(32)), gaps))
    found = fitted("hpm_ratio", rows, ridge=0.01).score(QUERIES)
    np.testing.assert_allclose(found, distances[:, 0] / distances[:, divisor], rtol=1e-6)


@pytest.mark.parametrize(("relative_ridge", "tolerance"), [(1, 1e-5), (1e-4, 1e-8)])
def test_large_per_class_covariances_match_dense_inverses(relative_ridge, tolerance, monkeypatch):
    """Large enough for float32 and several blocks, and with the eigenvectors too large to keep."""
    monkeypatch.setattr(linalg, "MAX_KEPT_BYTES", 0)
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(25), [300] * 8 + [200] * 14 + [30, 5, 1])
    mixing = rng.normal(size=(256, 256)) / np.arange(1, 257)[:, None]
    means = rng.normal(size=(25, 256))
    features, queries = (
        np.float32(5 + means[y] + rng.normal(size=(len(y), 256)) @ mixing) for y in (labels, range(25))
    )
    detector = ltood.create_detector("mahalanobis", relative_ridge=relative_ridge).fit(features, labels)
    assert (detector.basis.dtype == torch.float32) == (relative_ridge == 1)
    distances = []
    for label in range(25):
        members = features[labels == label].astype(float)
        residuals, gaps = members - members.mean(0), queries - members.mean(0)
        covariance = residuals.T @ residuals / max(len(members) - 1, 1) + detector.params["ridge"] * np.eye(256)
        distances.append((gaps.T * np.linalg.solve(covariance, gaps.T)).sum(0))
    np.testing.assert_allclose(detector.score(queries), np.min(distances, 0), rtol=10 * tolerance)


@pytest.mark.parametrize("name", ["relation", "relation_balanced"])
def test_relation(name):
    agreement = softmax(QUERIES @ W.T + B, 1) @ softmax(TRAIN @ W.T + B, 1).T
    edges = np.maximum(unit(QUERIES) @ unit(TRAIN).T, 0) * agreement
    sizes = 1 if name == "relation" else np.bincount(LABELS)[LABELS]
    expected = -(np.where(edges > 0.03, edges, 0) ** 2 / sizes).sum(1)
    np.testing.assert_allclose(fitted(name, power=2).score(QUERIES), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("form", ["authors", "openood"])
def test_vra(form):
    low, high = np.percentile(TRAIN, [70, 95], axis=0 if form == "authors" else None)
    assert np.any(low > 0)  # or the forms would agree below it
    shaped = np.where(low > QUERIES, 0 if form == "authors" else low, np.minimum(QUERIES, high))
    found = fitted("vra", lower=70, upper=95, form=form).score(QUERIES)
    np.testing.assert_allclose(found, -logsumexp(shaped @ W.T + B, 1), rtol=1e-5)


@pytest.mark.parametrize("params", [{}, {"bins": 60, "smoothing": 20, "logit_smoothing": 40}])
def test_weiper(params):
    detector = fitted("weiper", copies=4, **params)
    bins, smoothing, logit_smoothing = params.values() or (100, 4, 15)
    heads = detector.heads.double().numpy()
    np.testing.assert_allclose(np.linalg.norm(heads - W, axis=2) / np.linalg.norm(W, axis=1), 1.8, rtol=1e-5)

    def divergence(train, queries, width, floor):
        gap = np.ptp(train) / len(train)
        edges = np.linspace(train.min() - gap, train.max() + gap, bins + 1)
        usual = np.histogram(train, edges)[0] / train.size + floor
        own = np.array([np.histogram(row, edges)[0] / row.size for row in queries])
        own = uniform_filter1d(own, width, mode="nearest", origin=width % 2 - 1) + floor
        return entropy(own, usual[None], axis=1) + entropy(usual[None], own, axis=1)

    train_logits, logits = (np.einsum("nd,rkd->nrk", h, heads) + B for h in (TRAIN, QUERIES))
    expected = divergence(TRAIN, QUERIES, smoothing, 0.01) + 2.5 * divergence(
        train_logits, logits, logit_smoothing, 0.025
    )
    np.testing.assert_allclose(detector.score(QUERIES), expected - 0.1 * softmax(logits, 2).max(2).mean(1), atol=1e-8)


def test_she_has_a_pattern_for_a_class_that_is_never_right():
    detector = ltood.create_detector("she").fit([[2.0, 0], [4, 1], [3, 0]], [0, 1, 1], np.eye(3, 2))
    assert detector.score([[1.0, 0], [1, 2], [-1, -2]]).tolist() == [-2, -4.5, 2]


@pytest.mark.parametrize("name", ["fusion", "guarded_msp", "knn", "nnguide", "she"])
def test_working_in_pieces_moves_no_score(name, monkeypatch):
    rows = np.random.default_rng(0).permutation(len(TRAIN))
    queries = np.concatenate([QUERIES, -QUERIES[:8]])
    whole = fitted(name, rows).score(queries, midlevel=queries[:, :16])
    monkeypatch.setattr(left_out, "rows_at_once", lambda classes: 3)
    monkeypatch.setattr(neighbours, "BANK_ROWS", 73)  # the last piece has one row, which is fewer than k
    monkeypatch.setattr(training, "MAX_LOGITS", 500)
    np.testing.assert_allclose(fitted(name, rows).score(queries, midlevel=queries[:, :16]), whole, rtol=1e-5, atol=1e-5)


def test_guarded_msp_takes_nearly_the_same_scale_from_a_sample(monkeypatch):
    rng = np.random.default_rng(0)
    labels = np.arange(12000) % 4  # a plain stride would meet one class only
    features = 4 * np.eye(4, 16)[labels] + (1 + labels[:, None]) / 4 * rng.normal(size=(12000, 16))
    whole = ltood.create_detector("guarded_msp").fit(features, labels)
    monkeypatch.setattr(blends, "SAMPLE_DISTANCES", 0)
    monkeypatch.setattr(blends, "SAMPLE_IMAGES", 3000)
    sampled = ltood.create_detector("guarded_msp").fit(features, labels)
    assert 0 < abs(sampled.mean - whole.mean) * whole.scale < 0.05
    assert sampled.scale.item() == pytest.approx(whole.scale.item(), rel=0.05)


@pytest.mark.parametrize("name", ["fusion", "guarded_msp", "msp", "energy", "hpm", "hpm_ratio", "knn"])
def test_no_tensor_holds_all_images_against_all_classes(name):
    images, classes = 6000, 3000
    sizes = []

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    features = torch.rand(images, 4, generator=torch.Generator().manual_seed(0))
    with Watching():
        detector = ltood.create_detector(name)
        detector.fit(features, torch.arange(images) % classes, features[:classes], midlevel=features)
        detector.score(features[:1500], midlevel=features[:1500])
    assert images < max(sizes) < classes * classes / 2


@pytest.mark.parametrize("name", ["ash_b", "ash_s", "scale"])
def test_rescaling_of_signed_features(name):
    h = QUERIES - TRAIN.mean() + np.random.default_rng(0).normal(0, 0.1, QUERIES.shape)
    h[0] = -1 - np.arange(32) / 100  # even the largest are negative
    is_top = h >= np.sort(h)[:, -3, None]
    total = h.sum(1, keepdims=True)
    factor = np.exp(total / (h * is_top).sum(1, keepdims=True))
    shaped = {"ash_b": is_top * total / 3, "ash_s": h * is_top * factor, "scale": h * factor}[name]
    detector = ltood.create_detector(name, percentile=90).fit(TRAIN - TRAIN.mean(), LABELS, W, B)
    np.testing.assert_allclose(detector.score(h), -logsumexp(shaped @ W.T + B, 1), rtol=1e-4)
