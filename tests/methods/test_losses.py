"""Each loss against a slow, literal reading of its formula."""

import math

import numpy as np
import pytest
import torch
from scipy.special import ive

from ltood.methods import losses
from ltood.methods.baselines import adaptod, cocl, eat, logitnorm, oe, pascl, patt
from ltood.methods.engine.muon import Muon
from ltood.methods.engine.optimizers import OptimizerConfig

PRIOR = torch.tensor([0.1, 0.6, 0.05, 0.25], dtype=torch.float64)
LABELS = torch.tensor([0, 2, 1, 2, 3, 0, 1, 2])
IS_TAIL = (LABELS == 0) | (LABELS == 2)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def random(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def mean(values):
    return np.mean([float(value) for value in values])


def ce(logits, target):
    return math.log(sum(math.exp(z) for z in logits)) - float(logits[target])


def mean_ce(rows, targets):
    return mean(ce(z, y) for z, y in zip(rows, targets, strict=True))


def to_uniform(rows):
    return mean(ce(z, c) for z in rows for c in range(len(z)))


@pytest.mark.parametrize(("tau", "smoothing"), [(0, 0), (1, 0), (0.5, 0.2)])
def test_logit_adjustment(tau, smoothing):
    z = random(8, 4)
    expected = (1 - smoothing) * mean_ce(z + tau * PRIOR.log(), LABELS) + smoothing * to_uniform(z)
    assert losses.adjusted_cross_entropy(z, LABELS, PRIOR.log(), tau, smoothing) == pytest.approx(expected)


def test_oe():
    z, aux = random(8, 4), random(5, 4)
    assert oe.oe_loss(z, LABELS, aux) == pytest.approx(mean_ce(z, LABELS) + 0.5 * to_uniform(aux))


def test_logitnorm():
    z = random(8, 4)
    expected = mean_ce([row / (0.04 * (row.norm() + 1e-7)) for row in z], LABELS)
    assert logitnorm.logitnorm_loss(z, LABELS, 0.04, PRIOR.log(), 0) == pytest.approx(expected)


@pytest.mark.parametrize("outliers", [0, 3])
def test_pascl(outliers):
    raw = random(8 + outliers, 6)
    p, anchors = [row / row.norm() for row in raw], [i for i in range(8) if IS_TAIL[i]]
    expected = []
    for i in anchors:
        total = sum(math.exp(p[i] @ p[k] / 0.2) for k in [*anchors, *range(8, len(p))] if k != i)
        positives = [j for j in anchors if j != i and LABELS[j] == LABELS[i]]
        expected.append(mean(-math.log(math.exp(p[i] @ p[j] / 0.2) / total) for j in positives))
    assert pascl.partial_contrast(raw, LABELS, IS_TAIL, 0.2) == pytest.approx(mean(expected))


def test_eat():
    z, pasted, aux = random(8, 3, 6), random(8, 3, 6), random(5, 3, 6)
    expected = sum(
        mean_ce(z[:, h], LABELS + 2)
        + 0.05 * mean_ce(pasted[IS_TAIL, h], LABELS[IS_TAIL] + 2)
        + 0.05 * mean(ce(row, row[:2].argmax()) for row in aux[:, h])
        for h in range(3)
    )
    assert eat.eat_loss(z, LABELS, pasted, LABELS, IS_TAIL, aux, 2) == pytest.approx(expected)
    expected = sum(mean_ce(z[:, h, 2:] + PRIOR.log(), LABELS) for h in range(3))
    assert eat.eat_balancing_loss(z, LABELS, PRIOR.log()) == pytest.approx(expected)


def test_eat_pastes_one_box_of_the_tail_image():
    pasted = eat.paste(torch.zeros(200, 3, 16, 16), torch.ones(200, 3, 16, 16))[:, 0].bool()
    assert torch.equal(pasted, pasted.any(2, keepdim=True) & pasted.any(1, keepdim=True))
    assert 0.2 < pasted.float().mean() < 0.4  # half the area on average, less what the border clips


def test_cocl():
    h, prototypes, aux, negatives = random(8, 6), random(2, 6), random(5, 6), random(5, 6)
    index = torch.tensor([0, -1, 1, -2])[LABELS]

    def g(v):
        return torch.cat([v[:3] / v[:3].norm(), v[3:] / v[3:].norm()])

    rows = [([g(h[i]) @ g(key) / 0.07 for key in [*prototypes, *aux]], index[i]) for i in range(8) if IS_TAIL[i]]
    assert cocl.tail_prototype_loss(h, index, prototypes, aux) == pytest.approx(mean(ce(*row) for row in rows))
    margins = [
        max(0, max((a - p).norm() for p in aux) - (a - n).norm() + 1) for a, n in zip(aux, negatives, strict=True)
    ]
    assert cocl.head_margin_loss(aux, negatives, torch.ones(5, dtype=bool)) == pytest.approx(mean(margins), abs=1e-5)


@pytest.mark.parametrize("outliers", [0, 5])
def test_adaptod(outliers):
    z = random(8 + outliers, 4)
    p = z.exp() / z.exp().sum(0)
    expected = mean_ce(z[:8], LABELS) + mean(max(0, 4 / 8 - p[i].sum()) ** 2 for i in range(8))
    expected += mean(max(0, 1 - p[:8, c].sum()) ** 2 + p[8:, c].sum() ** 2 for c in range(4))
    expected += mean(row.sum() ** 2 for row in p[8:]) if outliers else 0
    assert adaptod.dual_normalised_energy_loss(z, LABELS) == pytest.approx(expected)


@pytest.mark.parametrize(("width", "radius"), [(32, 0.6), (512, 0.9), (512, 3.0)])
def test_patt(width, radius):
    f, means = random(8, width) / 4, torch.nn.functional.normalize(random(4, width)) * radius

    def g(kappa):
        return math.log(ive(width / 2 - 1, kappa)) + kappa - (width / 2 - 1) * math.log(kappa)

    kappa = 1e5 if radius > 1 else width * radius / (1 - radius**2)
    s = torch.tensor([[g(float((kappa * a / radius + row / 0.1).norm())) - g(kappa) for a in means] for row in f])
    assert patt.isac_loss(f, LABELS, means, PRIOR.log()) == pytest.approx(mean_ce(s + PRIOR.log(), LABELS), abs=1e-4)


def test_patts_calibration():
    h, aux, weight, predicted = random(8, 6), random(8, 6), random(4, 6), LABELS.flip(0) // 2
    s = sum((h[c == LABELS] * weight[c] / PRIOR[c]).mean(0) for c in range(4)) / 4
    s -= (aux * weight[predicted] / PRIOR[predicted, None]).mean(0)

    def sums(x, labels):
        return torch.stack([torch.cat([x[labels == c].sum(0), (labels == c).sum()[None]]) for c in range(4)])

    found = patt.calibration(weight, PRIOR.log(), sums(h, LABELS), sums(aux, predicted))
    torch.testing.assert_close(found, 2 * (s - s.min()) / (s.max() - s.min()))


def test_a_batch_with_no_tail_image_gives_zero_and_still_reaches_every_parameter():
    h, prototypes, none = random(8, 6).requires_grad_(), random(2, 6).requires_grad_(), torch.zeros(8, dtype=bool)
    loss = pascl.partial_contrast(h, LABELS, none, 0.1) + cocl.tail_prototype_loss(h, LABELS * 0 - 1, prototypes, None)
    assert loss == 0
    assert all((gradient == 0).all() for gradient in torch.autograd.grad(loss, [h, prototypes]))


def test_a_class_that_patt_has_not_seen_yet_gives_finite_gradients():
    f = random(8, 16).requires_grad_()
    [gradient] = torch.autograd.grad(patt.isac_loss(f, LABELS, torch.zeros(4, 16), PRIOR.log()), f)
    assert gradient.isfinite().all()


def newton_schulz(filters):
    """On the singular values themselves, in float64."""
    left, values, right = torch.linalg.svd(filters.double().flatten(1), full_matrices=False)
    values = values / values.norm()
    for _ in range(4):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return (left * values @ right).view(filters.shape)


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-3), (torch.bfloat16, 0.1)])
def test_muon_gives_each_matrix_its_own_newton_schulz_update_however_they_are_stacked(dtype, error):
    torch.manual_seed(0)
    shapes = [(16, 10, 3, 3), (16, 4, 3, 3), (40, 16), (16, 16), (40, 1, 3, 3), (9, 20, 1, 1), (1, 7)]
    params = [torch.zeros(shape) for shape in shapes]
    optimizer = Muon([{"params": params, "muon": True, "lr": 1, "weight_decay": 0}], momentum=0, dtype=dtype)
    for trained in (params, params, params[1:]):
        optimizer.zero_grad()
        for param in trained:
            param.zero_()
            param.grad = torch.randn_like(param) + torch.randn(param.shape[1:])  # one direction stands out
        optimizer.step()
        for param in trained:
            expected = -newton_schulz(param.grad)
            assert (param - expected).norm() < error * expected.norm()


def test_muon_orthogonalises_filters_and_is_nesterov_sgd_on_the_rest():
    filters, bias = torch.randn(4, 3, 3, 3), torch.randn(4)
    start, twin, settings = filters.clone(), bias.clone(), {"lr": 0.1, "weight_decay": 0.5}
    ours = Muon([{"params": [filters], "muon": True, **settings}, {"params": [bias], "muon": False, **settings}])
    theirs = torch.optim.SGD([twin], momentum=0.9, nesterov=True, **settings)
    gradient = torch.randn_like(filters)
    for step in range(3):
        filters.grad, bias.grad = None if step else gradient, torch.randn(4)
        twin.grad = bias.grad.clone()
        ours.step(), theirs.step()
    torch.testing.assert_close(bias, twin)
    torch.testing.assert_close(filters, 0.95 * start - 0.1 * newton_schulz(gradient).float())


def test_schedules():
    def factors(**options):
        return [OptimizerConfig(lr=1, least_warmup_steps=0, **options).factor(step, 10) for step in (0, 1, 6, 8)]

    assert factors(schedule="linear", warmup=0.2) == pytest.approx([0.5, 1, 0.5, 0.25])
    assert factors(schedule="step", warmup=0) == pytest.approx([1, 1, 0.1, 0.01])
    assert factors(schedule="step", warmup=0, milestones=[0.5, 0.5, 0.8]) == pytest.approx([1, 1, 0.01, 0.001])
    assert factors(schedule="cosine", warmup=0.2, final_lr=0.5)[2] == pytest.approx(0.75)


@pytest.mark.parametrize(("steps", "warmup", "rise"), [(2000, 0.03, 60), (126, 0.03, 40), (10, 0.03, 5), (126, 0, 1)])
def test_a_short_run_still_warms_up_gently(steps, warmup, rise):
    factors = [OptimizerConfig(warmup=warmup).factor(step, steps) for step in range(steps)]
    assert factors.index(1) + 1 == rise and factors[0] == 1 / rise
