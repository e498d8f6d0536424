"""Loss terms that several methods share. Masks take the place of branches, which would wait for the device."""

import functools
from collections.abc import Callable
from typing import ParamSpec, cast

import torch
from torch import Tensor
from torch.nn import functional as F

P = ParamSpec("P")
EXCLUDED = -1e9  # a logit that adds nothing to a softmax; -inf would give NaN gradients


def full_precision(loss: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """Run a loss outside autocast, on inputs of at least float32."""

    def widen(value: object) -> object:
        return value.float() if isinstance(value, Tensor) and value.dtype in (torch.bfloat16, torch.float16) else value

    @functools.wraps(loss)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> Tensor:
        with torch.autocast(cast(Tensor, args[0]).device.type, enabled=False):
            return cast(Callable[..., Tensor], loss)(*map(widen, args), **kwargs)

    return wrapped


@full_precision
def adjusted_cross_entropy(
    logits: Tensor, labels: Tensor, log_prior: Tensor, tau: float = 1.0, smoothing: float = 0.0
) -> Tensor:
    """Return the cross-entropy on `logits + tau * log(prior)`.

    Smoothing pulls the plain logits towards uniform. On the adjusted ones it would favour the rare classes twice.
    """
    loss = F.cross_entropy(logits + tau * log_prior, labels)
    return (1 - smoothing) * loss + smoothing * uniformity(logits) if smoothing else loss


@full_precision
def uniformity(logits: Tensor) -> Tensor:
    """Return the cross-entropy to the uniform distribution."""
    return (logits.logsumexp(1) - logits.mean(1)).mean()


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Return the mean where the mask holds; if it holds nowhere, 0 with a zero gradient."""
    return torch.where(mask, values, 0).sum() / mask.sum().clamp(min=1)


def draw_from(mask: Tensor, count: int) -> Tensor:
    """Return `count` random indices where the mask holds, with replacement; any indices if it holds nowhere."""
    return (torch.rand(count, len(mask), device=mask.device) + mask).argmax(1)
