"""HPM's distances for the training images, as if each were new. They put a new image's distance on a scale."""

import torch
from torch import Tensor

from ltood.detectors.errors import need
from ltood.detectors.linalg import CHUNK, ClassStatistics, whitening
from ltood.detectors.scores.mahalanobis import NO_COVARIANCE


def log_distance(distances: Tensor) -> Tensor:
    return distances.clamp(min=1e-3).log()


def hpm_metric(statistics: ClassStatistics, relative_ridge: float) -> tuple[Tensor, Tensor]:
    """HPM's whitening matrix, and the whitened class means."""
    need(statistics.mean_variance > 0, NO_COVARIANCE)
    whiten = whitening(*statistics.pooled_spectrum, relative_ridge * statistics.mean_variance)
    return whiten, statistics.means @ whiten


def standardisation(values: Tensor) -> tuple[Tensor, Tensor]:
    """The mean of each column, and the factor that gives it deviation 1; a constant column's is 0."""
    deviation = values.std(0)
    return values.mean(0), torch.where(deviation > 1e-9, 1 / deviation, 0)


def left_out(statistics: ClassStatistics, whiten: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
    """Each training image's least distance and largest cosine, had it no part in its class's mean or in the scatter.

    With few images for the width, a fitted image scores far lower than a new one, and all alike. Leaving out an image
    with the whitened residual `r` moves its class's mean by `-r / (n - 1)`, and by Sherman and Morrison's formula it
    turns the inner product `a.b` into `a.b + gain (r.a) (r.b)`.
    """
    origin = centres.mean(0)
    means = centres - origin
    products = means @ means.T
    # Made beforehand: small results that outlive each chunk's large matrices would keep their memory from being reused.
    distances, cosines = centres.new_empty(2, len(statistics.features))
    for start in range(0, len(distances), CHUNK):
        rows = slice(start, start + CHUNK)
        index = statistics.index[rows]
        own = index[:, None]
        x = statistics.mapped(statistics.features[rows]) @ whiten - origin
        r = x - means[index]
        r_r = r.square().sum(1, keepdim=True)
        r_x = (r * x).sum(1, keepdim=True)
        shift = 1 / (statistics.counts[own] - 1).clamp(min=1).double()
        gain = 1 / (statistics.freedom / (1 + shift) - r_r)

        x_mean = x @ means.T
        r_mean = x_mean - products[index]
        mean_mean = products.diagonal().expand_as(r_mean)
        mean_mean = mean_mean.scatter_add(1, own, shift * (shift * r_r - 2 * r_mean.gather(1, own)))
        x_mean.scatter_add_(1, own, -shift * r_x)
        r_mean.scatter_add_(1, own, -shift * r_r)

        x_x = x.square().sum(1, keepdim=True) + gain * r_x.square()
        mean_mean += gain * r_mean.square()
        x_mean += gain * r_x * r_mean
        distances[rows] = (x_x - 2 * x_mean + mean_mean).amin(1)
        cosines[rows] = (x_mean / (x_x * mean_mean).clamp(min=1e-30).sqrt()).amax(1)
    return distances, cosines
