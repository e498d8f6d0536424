"""Which training labels are probably wrong, by leave-one-out cross-validation of the nearest whitened class mean.

The model is that a share of the labels was drawn at random. That share, and the scale of the cosines, are those under
which the left-out images' labels are likeliest. On clean data the share comes out near 0, and no label is doubted.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ltood.detectors.left_out import left_out_products
from ltood.detectors.linalg import ClassStatistics, rows_at_once, unit

SHARES = (0.0, 0.005, 0.01, 0.02, 0.04, 0.08, 0.16, 0.3)
SCALES = (5.0, 7.0, 10.0, 14.0, 20.0, 28.0, 40.0, 56.0, 80.0)
ROUNDS = 3  # each judges the labels without those that the one before doubted
RIVALS = 32  # of an image's cosines to other classes, the largest so many count
FEWEST_KEPT = 2  # of each class


class Metric(NamedTuple):
    """HPM's metric of some images: their statistics, and the matrix that whitens them."""

    statistics: ClassStatistics
    whiten: Tensor

    @classmethod
    def of(cls, vectors: Tensor, labels: Tensor) -> "Metric":
        statistics = ClassStatistics(vectors, labels, on_sphere=False)
        return cls(statistics, statistics.hpm_whitening())

    @property
    def origin(self) -> Tensor:
        return self.statistics.means.mean(0)


class Verdicts(NamedTuple):
    """What the other images say of each of N images.

    Attributes:
        trusted: A mask of the labels that a head is fitted to.
        metric: That of the trusted images.
        share: The share of wrong labels, as estimated from the other classes.
        probability: That of its own label, with every class counting alike, so that none is doubted for being rare.
        rival: The likeliest other class.
    """

    trusted: Tensor
    metric: Metric
    share: Tensor
    probability: Tensor
    rival: Tensor

    def chance_wrong(self, least_share: float) -> Tensor:
        """Return the chance that each label is wrong, if at least that share of all labels is."""
        return _chance_wrong(self.probability, self.share.clamp(min=least_share), len(self.metric.statistics.classes))


def judge_labels(vectors: Tensor, labels: Tensor) -> Verdicts:
    """Judge the labels (N,) of vectors (N, d). A label is trusted unless it is more likely wrong than right."""
    classes, index, counts = labels.unique(return_inverse=True, return_counts=True)
    trusted = torch.ones_like(labels, dtype=torch.bool)
    metric = Metric.of(vectors, labels)
    for _ in range(ROUNDS):
        cosines, columns = _cosines(vectors, index, trusted, metric)
        scale, share = _likeliest(cosines, index, counts.log()[columns], len(classes))
        probability = (scale * cosines).softmax(1)[:, 0]
        wanted = (_chance_wrong(probability, share, len(classes)) < 0.5) | _best_of_each(probability, index, counts)
        if torch.equal(wanted, trusted):
            break
        trusted = wanted
        metric = Metric.of(vectors[trusted], labels[trusted])
    return Verdicts(trusted, metric, share, probability, classes[columns[:, min(1, len(classes) - 1)]])


def _cosines(vectors: Tensor, index: Tensor, trusted: Tensor, metric: Metric) -> tuple[Tensor, Tensor]:
    """Return each image's cosines to its own class and then to its nearest rivals, and which classes those are."""
    centres = metric.statistics.means @ metric.whiten
    count = min(RIVALS, len(centres) - 1)
    cosines, columns = centres.new_empty(len(index), 1 + count), index[:, None].repeat(1, 1 + count)

    def keep(rows: Tensor, found: Tensor) -> None:
        own = index[rows, None]
        rivals = found.scatter(1, own, -2.0).topk(count)
        cosines[rows], columns[rows] = (
            torch.cat([found.gather(1, own), rivals.values], 1),
            torch.cat([own, rivals.indices], 1),
        )

    fitted = trusted.nonzero()[:, 0]
    everyone = torch.arange(len(fitted), device=fitted.device)
    for products in left_out_products(metric.statistics, metric.whiten, centres, everyone):
        keep(fitted[products.places], products.cosines())
    directions = unit(centres - centres.mean(0))
    for rows in (~trusted).nonzero()[:, 0].split(rows_at_once(len(centres))):
        keep(rows, unit((vectors[rows].double() - metric.origin) @ metric.whiten) @ directions.T)
    return cosines, columns


def _likeliest(cosines: Tensor, index: Tensor, log_sizes: Tensor, classes: int) -> tuple[float, Tensor]:
    """Return the scale that explains the labels best, and for each image the share of wrong labels that does.

    That share is the one which the other classes show. Otherwise a rare class that is hard to tell from a common one
    would itself be the proof that its labels are wrong.
    """
    shares = cosines.new_tensor(SHARES)
    by_class = cosines.new_zeros(len(SCALES), classes, len(SHARES))
    for scale, sums in zip(SCALES, by_class, strict=True):
        own = (scale * cosines + log_sizes).softmax(1)[:, :1]
        given = (1 - shares) * own + shares * (1 - own) / max(classes - 1, 1)
        sums.index_add_(0, index, given.clamp(min=1e-300).log())
    best = int(by_class.sum(1).amax(1).argmax())
    return SCALES[best], shares[(by_class[best].sum(0) - by_class[best]).argmax(1)][index]


def _chance_wrong(probability: Tensor, share: Tensor, classes: int) -> Tensor:
    wrong = share * (1 - probability) / max(classes - 1, 1)
    return wrong / (wrong + (1 - share) * probability).clamp(min=1e-300)


def _best_of_each(probability: Tensor, index: Tensor, counts: Tensor) -> Tensor:
    """Return a mask of each class's `FEWEST_KEPT` likeliest images."""
    order = probability.argsort(descending=True, stable=True)
    order = order[index[order].argsort(stable=True)]
    places = torch.arange(len(order), device=order.device) - (counts.cumsum(0) - counts)[index[order]]
    return torch.zeros_like(order, dtype=torch.bool).index_put_((order,), places < FEWEST_KEPT)
