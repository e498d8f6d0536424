import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch.nn import functional as F
from torch.profiler import ProfilerActivity, profile

from ltood.errors import InputError
from ltood.models import probe
from ltood.models.probe import fit_probe, probe_bytes, probe_loss

LONG_TAIL = [1500, 300, 60, 20, 5, 2, 1]


def made_up(counts, signal=1.0, width=24, offset=1.0):
    """Features of length 25 with a common direction and a decaying spectrum."""
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    centres, noise = (torch.randn(rows, width, generator=generator) for rows in (len(counts), len(labels)))
    return 25 * F.normalize((signal * centres[labels] + noise) / torch.arange(1, width + 1).sqrt() + offset), labels


def logits(features, weight, bias):
    values = F.linear(features.double(), torch.as_tensor(weight).double(), torch.as_tensor(bias).double())
    return values - values.mean(1, keepdim=True)


@pytest.mark.parametrize("decay", [1e-1, 1e-3, 1e-5])
@pytest.mark.parametrize(("signal", "offset"), [(0, 0.3), (0.5, 0.3), (3, 0.3), (1, 10)])
def test_the_head_is_scikit_learns_less_the_prior(signal, offset, decay):
    features, labels = made_up(LONG_TAIL, signal, offset=offset)
    theirs = LogisticRegression(C=1 / (2 * decay * len(labels)), solver="newton-cholesky", tol=1e-10, max_iter=300)
    theirs.fit(features.double().numpy(), labels.numpy())
    expected = logits(features, theirs.coef_, theirs.intercept_ - 0.7 * np.log(LONG_TAIL))
    weight, bias = fit_probe(features, labels, len(LONG_TAIL), tau=0.7, decay=decay)
    assert (logits(features, weight, bias) - expected).abs().max() < 0.05 and abs(bias.mean()) < 1e-3


def test_the_loss_and_its_gradient_are_autograds():
    features, labels = made_up(LONG_TAIL)
    head = (0.2 * torch.randn(7, 25, generator=torch.Generator().manual_seed(1))).double().requires_grad_()
    expected = F.cross_entropy(F.linear(features.double(), head[:, :-1], head[:, -1]), labels)
    expected = expected + 0.01 * head[:, :-1].square().sum()
    expected.backward()
    loss = probe_loss(head.detach().float(), features, labels, 0.01)
    assert loss.value == pytest.approx(expected.item(), rel=1e-5)
    torch.testing.assert_close(loss.gradient, head.grad.float(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("signal", [0, 0.5, 3])
def test_a_start_that_has_seen_the_held_out_images_does_not_leak_them(signal):
    features, labels = made_up([40, 20, 10, 5, 3, 2] * 4, signal, width=96, offset=0.1)
    rows = torch.arange(len(labels)) % 5 > 0
    whole = fit_probe(features, labels, 24, 1, 1e-3)
    cold = fit_probe(features[rows], labels[rows], 24, 1, 1e-3)
    assert (logits(features, *whole) - logits(features, *cold)).abs().max() > 0.5
    for start in (whole, (-10 * whole[0] + 1, whole[1] + 50)):
        before = [tensor.clone() for tensor in start]
        warm = fit_probe(features[rows], labels[rows], 24, 1, 1e-3, start)
        assert (F.linear(features, *warm) - F.linear(features, *cold)).abs().max() < 0.05
        assert all(map(torch.equal, start, before))


def test_a_class_with_no_image_is_never_predicted_whatever_the_start():
    features, labels = made_up([30, 0, 10, 5])
    start = torch.ones(4, 24), torch.tensor([0.0, 100, 0, 0])
    weight, bias = fit_probe(features, labels, 4, 1, 1e-3, start)
    assert F.linear(-features, weight, bias).softmax(1)[:, 1].max() < 1e-9
    without = fit_probe(features, labels.unique(return_inverse=True)[1], 3, 1, 1e-3)
    torch.testing.assert_close(
        F.linear(features, weight, bias)[:, [0, 2, 3]], F.linear(features, *without), atol=0.02, rtol=0
    )


@pytest.mark.parametrize("counts", [[3], [1, 1], [9, 3]])
def test_images_that_are_all_alike_leave_every_class_equally_likely(counts):
    labels = made_up(counts)[1]
    features = torch.full((len(labels), 25), 5.0)
    assert F.linear(features, *fit_probe(features, labels, len(counts), 1, 1e-3)).abs().max() < 0.01


def test_the_fit_is_the_same_in_any_mode_and_leaves_the_random_state():
    features, labels = made_up([30, 10, 5])
    state = torch.get_rng_state()
    plain = fit_probe(features, labels, 3, 1, 1e-3)
    with torch.inference_mode(), torch.autocast("cpu"):
        other = fit_probe(features.clone(), labels.clone(), 3, 1, 1e-3)
    assert all(map(torch.equal, plain, other)) and not other[0].is_inference()
    assert torch.equal(state, torch.get_rng_state())


def test_no_tensor_has_a_row_for_each_image_and_a_column_for_each_class(monkeypatch):
    monkeypatch.setattr(probe, "CHUNK", 128)
    features, labels = made_up([20] * 100, width=8)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as record:
        probe_loss(torch.zeros(100, 9), features, labels, 1e-3)
    assert 0 < max(event.self_cpu_memory_usage for event in record.events()) <= 4 * 128 * 100
    assert probe_bytes(400_000, 8000, 384) < 1e9


def test_a_fit_that_cannot_end_is_refused(monkeypatch):
    features, labels = made_up([30, 10, 5])
    with pytest.raises(InputError, match="not finite"):
        fit_probe(features / 0, labels, 3, 1, 1e-3)
    monkeypatch.setattr(probe, "MOST_PASSES", 2)
    with pytest.raises(InputError, match="did not settle"):
        fit_probe(features, labels, 3, 1, 1e-3)
