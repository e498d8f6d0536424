"""A linear head on a frozen backbone's features: PC-ERM with a ridge, solved by L-BFGS."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def log_prior_of(labels: Tensor, classes: int) -> Tensor:
    """The log of each class's share. A class with no image counts as one: at log 0 its logit would never fall.

    >>> log_prior_of(torch.tensor([0, 0, 1]), 3).exp()
    tensor([0.5000, 0.2500, 0.2500])
    """
    counts = torch.bincount(labels, minlength=classes).clamp(min=1)
    return (counts / counts.sum()).log()


def probe_loss(head: nn.Linear, features: Tensor, labels: Tensor, offsets: Tensor, decay: float) -> Tensor:
    """`cross_entropy(head(features) + offsets, labels) + decay * |weight|^2`, where `offsets` is `tau * log(prior)`."""
    with torch.autocast(features.device.type, enabled=False):
        return F.cross_entropy(head(features) + offsets, labels) + decay * head.weight.square().sum()


def probe_optimizer(parameters: Iterable[nn.Parameter]) -> torch.optim.LBFGS:
    """One step of it reaches the minimum, which is unique."""
    return torch.optim.LBFGS(
        parameters, max_iter=100, history_size=10, tolerance_change=1e-6, line_search_fn="strong_wolfe"
    )


def probe_bytes(images: int, classes: int, width: int) -> int:
    """Return the memory that `fit_probe` needs besides the features."""
    return 4 * (4 * images * classes + images * width + 30 * classes * width)


def fit_probe(
    features: Tensor, labels: Tensor, classes: int, tau: float, decay: float, start: tuple[Tensor, Tensor] | None = None
) -> tuple[Tensor, Tensor]:
    """Return the weight (K, d) and bias (K,) that minimise `probe_loss` on features (N, d) and labels (N,).

    `start` is a weight and bias to begin from.
    """
    with torch.inference_mode(False), torch.enable_grad():
        features, labels = features.clone(), labels.clone()  # either may be an inference tensor
        head = nn.utils.skip_init(nn.Linear, features.shape[1], classes, device=features.device)
        for parameter in head.parameters():
            nn.init.zeros_(parameter)
        if start is not None:
            head.load_state_dict({"weight": start[0], "bias": start[1]})
        offsets = tau * log_prior_of(labels, classes)
        optimizer = probe_optimizer(head.parameters())

        def closure() -> Tensor:
            optimizer.zero_grad()
            loss = probe_loss(head, features, labels, offsets, decay)
            loss.backward()
            return loss

        optimizer.step(closure)
    return head.weight.detach(), head.bias.detach()
