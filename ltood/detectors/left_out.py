"""Each training image beside the class means, as a fit to all the other images would see it.

With few images for the width, a fitted image lies far nearer to its class than a new one, and all alike. Leaving out an
image with the whitened residual `r` moves its class's mean by `-r / (n - 1)`, and by Sherman and Morrison's formula it
turns the inner product `a.b` into `a.b + gain (r.a) (r.b)`.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ltood.detectors.linalg import ClassStatistics, rows_at_once


class Products(NamedTuple):
    """Inner products of some images `x` and the K class means, about the mean of those means."""

    places: Tensor  # (n,) in the rows that were asked for
    x_x: Tensor  # (n, 1)
    x_mean: Tensor  # (n, K)
    mean_mean: Tensor  # (n, K)

    def distances(self) -> Tensor:
        return self.x_mean.mul(-2).add_(self.x_x).add_(self.mean_mean)

    def cosines(self) -> Tensor:
        return self.x_mean / (self.mean_mean * self.x_x).clamp_(min=1e-30).sqrt_()


def can_be_left_out(statistics: ClassStatistics) -> Tensor:
    """Return a mask of the images whose class has another image."""
    return statistics.counts[statistics.index] > 1


def left_out_products(statistics: ClassStatistics, whiten: Tensor, centres: Tensor, rows: Tensor) -> Iterator[Products]:
    """Yield the products of the images `rows`, some at a time. `centres` are the whitened class means."""
    origin = centres.mean(0)
    means = centres - origin
    step = rows_at_once(len(means))
    squares = torch.cat([(block @ block.T).diagonal() for block in means.split(step)])
    for places, products in _with_products(statistics.index[rows], means, step):
        own = statistics.index[rows[places], None]
        x = statistics.mapped(statistics.features[rows[places]]) @ whiten - origin
        r = x - means[own[:, 0]]
        r_r = r.square().sum(1, keepdim=True)
        r_x = (r * x).sum(1, keepdim=True)
        shift = 1 / (statistics.counts[own] - 1).clamp(min=1).double()
        gain = 1 / (statistics.freedom / (1 + shift) - r_r)

        x_mean = x @ means.T
        r_mean = x_mean - products
        mean_mean = squares.expand_as(r_mean).scatter_add(1, own, shift * (shift * r_r - 2 * r_mean.gather(1, own)))
        x_mean.scatter_add_(1, own, -shift * r_x)
        r_mean.scatter_add_(1, own, -shift * r_r)

        x_x = x.square().sum(1, keepdim=True) + gain * r_x.square()
        mean_mean += r_mean.square().mul_(gain)
        x_mean += r_mean.mul_(gain * r_x)
        yield Products(places, x_x, x_mean, mean_mean)


def left_out(
    statistics: ClassStatistics, whiten: Tensor, centres: Tensor, rows: Tensor | None = None, with_cosines: bool = False
) -> tuple[Tensor, Tensor]:
    """Return each training image's least distance and largest cosine to a class mean, by a fit to the other images.

    `rows` chooses the images, all by default. The cosines are 0 unless they are asked for.
    """
    rows = torch.arange(len(statistics.index), device=centres.device) if rows is None else rows
    # Made beforehand: small results that outlive each chunk's large matrices would keep their memory from being reused.
    distances, cosines = centres.new_zeros(2, len(rows))
    for products in left_out_products(statistics, whiten, centres, rows):
        distances[products.places] = products.distances().amin(1)
        if with_cosines:
            cosines[products.places] = products.cosines().amax(1)
    return distances, cosines


def _with_products(index: Tensor, means: Tensor, step: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield up to `step` places in `index` at a time, with the inner products of their classes' means and all means."""
    for first in range(0, len(means), step):
        products = means[first : first + step] @ means.T
        for places in ((index >= first) & (index < first + step)).nonzero()[:, 0].split(step):
            yield places, products[index[places] - first]
