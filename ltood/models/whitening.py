"""The step between a pretrained backbone and its head: two depths joined, and whitened as HPM whitens."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def joined(last: Tensor, middle: Tensor | None) -> Tensor:
    """Return the directions of a backbone's output (N, d) and of its middle's (N, m), side by side at length 1.

    >>> joined(torch.tensor([[0.0, 9.0]]), torch.tensor([[2.0]])).square()
    tensor([[0.0000, 0.5000, 0.5000]])
    """
    parts = [F.normalize(part.float()) for part in (last, middle) if part is not None]
    return torch.cat(parts, 1) / len(parts) ** 0.5


class Whitening(nn.Module):
    """The map `x -> length * unit((x - origin) @ matrix)`. Until it is fitted, it only scales."""

    origin: Tensor
    matrix: Tensor

    def __init__(self, width: int, length: float) -> None:
        super().__init__()
        self.length = length
        self.register_buffer("origin", torch.zeros(width))
        self.register_buffer("matrix", torch.eye(width))

    def forward(self, unwhitened: Tensor) -> Tensor:
        whitened = (unwhitened.to(self.origin.device) - self.origin) @ self.matrix
        return (self.length * F.normalize(whitened)).to(unwhitened.device)
