"""A linear head on a frozen backbone's features: PC-ERM with a ridge, solved by preconditioned L-BFGS.

Inside this module a head is one matrix (K, d + 1), with the bias as its last column.
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ltood.errors import InputError, require

CHUNK = 1024  # images whose logits are held at once
HISTORY = 8  # steps that L-BFGS remembers
TOLERANCE = 0.003  # the fit ends when its next step would move no class's logits by more than this
LOOSE_TOLERANCE = 0.02  # the same for over a million logits, where a pass is dear
LARGEST_MOVE = 30.0  # no step moves them by more than this
MOST_PASSES = 5000
ABSENT_BIAS = -30.0  # of a class with no image, whose best bias would be minus infinity


class Loss(NamedTuple):
    """The loss at one head.

    Attributes:
        gradient: (K, d + 1).
        errors: (K, 1), each class's mean of `|probability - target|`. It bounds the curvature along that class's bias.
    """

    value: float
    gradient: Tensor
    errors: Tensor


def log_prior_of(labels: Tensor, classes: int) -> Tensor:
    """Return the log of each class's share. A class with no image counts as one, so that the result is finite.

    >>> log_prior_of(torch.tensor([0, 0, 1]), 3).exp()
    tensor([0.5000, 0.2500, 0.2500])
    """
    counts = torch.bincount(labels, minlength=classes).clamp(min=1)
    return (counts / counts.sum()).log()


def probe_bytes(images: int, classes: int, width: int) -> int:
    """Return an upper estimate of the memory that `fit_probe` needs besides the features."""
    heads = (2 * HISTORY + 16) * classes * (width + 1)
    chunks = 4 * min(images, CHUNK) * (classes + width)
    return 4 * (heads + chunks + 6 * width**2 + 16 * images)


def fit_probe(
    features: Tensor, labels: Tensor, classes: int, tau: float, decay: float, start: tuple[Tensor, Tensor] | None = None
) -> tuple[Tensor, Tensor]:
    """Return the weight (K, d) and bias (K,) that minimise `cross_entropy(logits + tau * log(prior)) + decay * |W|^2`.

    The minimum is unique but for a shift of all the biases, so they are given a mean of zero. A class with no image
    gets no weight and `ABSENT_BIAS`.

    Args:
        features: (N, d).
        labels: (N,), on the same device.
        classes: K.
        tau: The weight of the log prior.
        decay: The weight of the ridge.
        start: A weight and bias to begin from. It saves time, and changes the logits only by hundredths.
    """
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(features.device.type, enabled=False):
        # The bias is free, so the prior only shifts it: plain logistic regression is fitted, and then shifted.
        present, renumbered = labels.unique(return_inverse=True)
        log_prior = log_prior_of(renumbered, len(present))
        head = features.new_zeros(len(present), features.shape[1] + 1)
        head[:, -1] = log_prior
        if start is not None:
            head = torch.column_stack(start).to(features)[present]
            head[:, -1] += tau * log_prior
        curvature = _Curvature(features, renumbered, len(present), decay)
        tolerance = LOOSE_TOLERANCE if len(labels) * len(present) > 1e6 else TOLERANCE
        head -= head.mean(0)
        head = _minimise(lambda at: probe_loss(at, features, renumbered, decay), head, curvature, tolerance)
        shifted = head[:, -1] - tau * log_prior
        weight, bias = features.new_zeros(classes, features.shape[1]), features.new_full((classes,), ABSENT_BIAS)
        weight[present], bias[present] = head[:, :-1], shifted - shifted.mean()
    return weight, bias


def probe_loss(head: Tensor, features: Tensor, labels: Tensor, decay: float) -> Loss:
    """Return the mean cross-entropy plus `decay * |weight|^2`, with its gradient, in one pass over the features."""
    weight, bias = head[:, :-1].contiguous(), head[:, -1].contiguous()
    by_weight, by_bias, errors = torch.zeros_like(weight), torch.zeros_like(bias), torch.zeros_like(bias)
    losses = features.new_empty(len(labels), 1)
    for part, targets, loss in zip(*(t.split(CHUNK) for t in (features, labels[:, None], losses)), strict=True):
        log_probabilities = F.linear(part, weight, bias).log_softmax(1)
        own = log_probabilities.gather(1, targets)
        residuals = log_probabilities.clamp_(min=-50).exp_().scatter_(1, targets, 0)  # denormal numbers are slow
        missed = residuals.sum(1, keepdim=True)  # 1 - p, which a subtraction would round to zero for an easy image
        loss.copy_(-torch.where(missed < 0.5, torch.log1p(-missed), own))
        residuals.scatter_(1, targets, -missed)
        by_weight.addmm_(residuals.T, part)
        by_bias += residuals.sum(0)
        errors += residuals.abs_().sum(0)
    value = losses.cpu().double().mean() + decay * weight.square().sum(1).cpu().double().sum()
    gradient = torch.column_stack([by_weight / len(labels) + 2 * decay * weight, by_bias / len(labels)])
    return Loss(float(value), gradient, errors[:, None] / len(labels))


class _Curvature:
    """An estimate of the loss's Hessian that is cheap to invert, with one block for each class.

    A class's block is half its `Loss.errors` times the second moment of the images it is unsure of, plus the ridge.
    Half of those are its own and the others resemble it, so their centre is put three quarters of the way from the mean
    of all the features to the class's mean. One covariance about these centres serves every class.
    """

    def __init__(self, features: Tensor, labels: Tensor, classes: int, decay: float) -> None:
        chunks = list(zip(features.split(CHUNK), labels.split(CHUNK), strict=True))
        sums = torch.zeros(classes, features.shape[1], dtype=features.dtype, device="cpu")
        for part, of in chunks:
            sums.index_add_(0, of.cpu(), part.cpu())  # on a GPU, its order of adding varies from run to run
        require(bool(sums.isfinite().all()), "The backbone gave features that are not finite, so no head can be fitted")
        self.mean = features.mean(0)
        self.centres = self.mean.lerp(sums.to(features) / torch.bincount(labels)[:, None], 0.75)
        covariance = features.new_zeros(features.shape[1], features.shape[1])
        for part, of in chunks:
            centred = part - self.centres[of]
            covariance.addmm_(centred.T, centred, alpha=1 / len(labels))
        variances, axes = torch.linalg.eigh(covariance.cpu().double())
        self.variances, self.axes = variances.clamp(min=0).to(features), axes.to(features)
        self.radius = (sum((part - self.mean).square().sum() for part, _ in chunks) / len(labels)) ** 0.5
        self.decay = decay

    def solve(self, gradient: Tensor, errors: Tensor) -> Tensor:
        """Return the inverse Hessian times `gradient`, less its mean over the classes, which no softmax can see."""
        errors = errors.clamp(min=1e-12) / 2
        by_weight, by_bias = gradient[:, :-1], gradient[:, -1:]
        weight = (by_weight - by_bias * self.centres) @ self.axes / (errors * self.variances + 2 * self.decay)
        weight = weight @ self.axes.T
        step = torch.column_stack([weight, by_bias / errors - (weight * self.centres).sum(1, keepdim=True)])
        return step - step.mean(0)

    def move(self, step: Tensor) -> float:
        """Return the most that `step` can change a logit of an image at the usual distance from the features' mean."""
        weight, bias = step[:, :-1], step[:, -1]
        return float((self.radius * weight.norm(dim=1) + (weight @ self.mean + bias).abs()).max())


def _minimise(loss_at: Callable[[Tensor], Loss], head: Tensor, curvature: _Curvature, tolerance: float) -> Tensor:
    """Return the head with the least loss, or refuse if it is not reached.

    torch's L-BFGS takes no preconditioner, and stops by the change in the mean loss, in which a rare class is lost.
    """
    history: deque[tuple[Tensor, Tensor]] = deque(maxlen=HISTORY)
    loss, step = loss_at(head), None
    for _ in range(MOST_PASSES):
        if step is None:
            step = -_quasi_newton(loss.gradient, history, partial(curvature.solve, errors=loss.errors))
            move = curvature.move(step)
            if move < tolerance:
                return head + step
            step *= min(1, LARGEST_MOVE / move)
        new = loss_at(head + step)
        if new.value > loss.value * (1 + 1e-6) + 1e-4 * _dot(step, loss.gradient):  # Armijo's rule, with rounding
            step *= 0.3
            continue
        change = new.gradient - loss.gradient
        if _dot(step, change) > 0:
            history.append((step, change))
        head, loss, step = head + step, new, None
    raise InputError(f"The head did not settle in {MOST_PASSES:,} passes over the features. Raise model.decay.")


def _quasi_newton(gradient: Tensor, history: deque[tuple[Tensor, Tensor]], solve: Callable[[Tensor], Tensor]) -> Tensor:
    """Return L-BFGS's inverse Hessian times `gradient`: `solve`, corrected by past steps and changes of gradient."""
    if not history:
        return solve(gradient)
    rest, terms = gradient.clone(), []
    for step, change in reversed(history):
        product = _dot(step, change)
        share = _dot(step, rest) / product
        rest.sub_(change, alpha=share)
        terms.append((step, change, product, share))
    step, change = history[-1]
    result = solve(rest) * (_dot(step, change) / _dot(change, solve(change)))
    for step, change, product, share in reversed(terms):
        result.add_(step, alpha=share - _dot(change, result) / product)
    return result


def _dot(one: Tensor, other: Tensor) -> float:
    return float(one.flatten() @ other.flatten())
