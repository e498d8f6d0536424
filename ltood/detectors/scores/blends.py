"""ltood's own blends of several scores, each standardised over training images that are scored as if new."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import torch
from torch import Tensor

from ltood.detectors.base import Detector
from ltood.detectors.left_out import can_be_left_out, left_out
from ltood.detectors.linalg import ClassStatistics, energy, squared_distances, unit, whitening
from ltood.detectors.registry import register_detector
from ltood.detectors.scores.mahalanobis import NO_COVARIANCE
from ltood.detectors.training import Training, need
from ltood.errors import require

RIDGE = 1.0  # relative to the mean variance, as in `hpm`
MIDLEVEL_RIDGE = 0.01
PRIOR_IMAGES = 20  # a class's own statistics are mixed with this many images' worth of the overall ones
# `guarded_msp` takes its mean and deviation from this many images, or from more where the classes are few.
SAMPLE_IMAGES = 4096
SAMPLE_DISTANCES = 1 << 22


@register_detector
class Fusion(Detector):
    """`std(std(log hpm) + energy_weight std(energy) + cosine_weight std(log(1 - cos))) + midlevel_weight alarm`.

    `std` standardises over the training images, each left out of its own fit. `cos` is the largest cosine to a class
    mean in HPM's metric, about the mean of those means.

    The last layer tells classes apart but discards texture, which gives far OOD away; the middle keeps texture but is
    mere noise on near OOD. So the middle counts only where it is unusual: `alarm = max(std(log hpm_mid) - margin, 0)`.
    With `by_class`, that `std` is a class's own, or a known class that looks like a texture would set the alarm off.
    It is averaged over three guesses at the class: the head's, `hpm`'s and `hpm_mid`'s.
    """

    name = "fusion"
    sweep = {"energy_weight": (0.0, 0.3, 0.6), "cosine_weight": (0.0, 1.0), "midlevel_weight": (0.5, 1.0, 2.0)}
    energy_weight: float = 0.3
    midlevel_weight: float = 1.0
    margin: float = 0.75
    cosine_weight: float = 1.0
    by_class: bool = True

    @property
    def reads(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("features", "logits", "midlevel") if self.midlevel_weight else ("features", "logits")

    def check(self) -> None:
        weights = (self.energy_weight, self.cosine_weight, self.midlevel_weight)
        require(min(weights) >= 0, "the weights cannot be negative")

    def learn(self, training: Training) -> None:
        need(
            training.has_output("midlevel") or not self.midlevel_weight,
            "it needs mid-level features (the `midlevel` output); set midlevel_weight to 0 to do without them",
        )
        energies = training.reduce_logits(energy)
        statistics = training.statistics(on_sphere=True)
        self.whiten, self.centres = hpm_metric(statistics, RIDGE)
        distances, cosines = left_out(statistics, self.whiten, self.centres, with_cosines=True)
        columns = [log_distance(distances), energies]
        if self.midlevel_weight:
            middle = training.statistics(on_sphere=True, of="midlevel")
            self.mid_whiten, self.mid_centres = hpm_metric(middle, MIDLEVEL_RIDGE)
            columns.append(log_distance(left_out(middle, self.mid_whiten, self.mid_centres)[0]))

        usable = can_be_left_out(statistics)
        terms = torch.stack(columns, 1)[usable]
        angles = _log_angle(cosines[usable])
        self.mean, self.scale = standardisation(terms)
        self.cosine_mean, self.cosine_scale = standardisation(angles)
        z = (terms - self.mean) * self.scale
        blend = z[:, 0] + self.energy_weight * z[:, 1]
        self.spread = (blend + self.cosine_weight * (angles - self.cosine_mean) * self.cosine_scale).std()
        need(self.spread > 1e-6, "the training images all score the same")
        if self.midlevel_weight and self.by_class:
            classes = training.num_logits
            require(training.labels.max() < classes, "A label is outside the logits")
            self.classes = statistics.classes
            self.class_mean, self.class_deviation = _by_class(z[:, 2], training.labels[usable], classes)

    def forward(self, features: Tensor, logits: Tensor, midlevel: Tensor | None = None) -> Tensor:
        whitened = unit(features.double()) @ self.whiten
        distance, nearest = squared_distances(whitened, self.centres).min(1)
        blend = self._standard(0, log_distance(distance))
        blend = blend + self.energy_weight * self._standard(1, energy(logits))
        if self.cosine_weight:
            origin = self.centres.mean(0)
            cosines = (unit(whitened - origin) @ unit(self.centres - origin).T).amax(1)
            blend = blend + self.cosine_weight * (_log_angle(cosines) - self.cosine_mean) * self.cosine_scale
        if midlevel is None or not self.midlevel_weight:
            return blend / self.spread
        distance, mid_nearest = squared_distances(unit(midlevel.double()) @ self.mid_whiten, self.mid_centres).min(1)
        middle = self._standard(2, log_distance(distance))
        if self.by_class:
            guesses = torch.stack([logits.argmax(1), self.classes[nearest], self.classes[mid_nearest]])
            middle = ((middle - self.class_mean[guesses]) / self.class_deviation[guesses]).mean(0)
        return blend / self.spread + self.midlevel_weight * (middle - self.margin).clamp(min=0)

    def _standard(self, column: int, values: Tensor) -> Tensor:
        return (values - self.mean[column]) * self.scale[column]


def _log_angle(cosines: Tensor) -> Tensor:
    return (1 - cosines).clamp(min=1e-6).log()


def _by_class(z: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Return the mean and deviation of standardised values in each class, drawn towards 0 and 1 where it is small."""
    counts = torch.bincount(labels, minlength=classes) + PRIOR_IMAGES
    mean = z.new_zeros(classes).index_add_(0, labels, z) / counts
    squares = z.new_full((classes,), PRIOR_IMAGES).index_add_(0, labels, (z - mean[labels]).square())
    return mean, (squares / counts).sqrt()


@register_detector
class GuardedMSP(Detector):
    """`log((1 - p) / p) + weight * max(std(log hpm) - margin, 0)`, where `p` is the largest softmax probability.

    On a frozen backbone `msp` tells look-alike classes apart best, but it can be confident about noise. `hpm` is never
    fooled by that, but it takes a known class in another light for unknown. So it counts only far beyond the training
    images, over which `std` standardises, each left out of its own fit. Elsewhere this ranks images as `msp` does.
    """

    name = "guarded_msp"
    sweep: ClassVar[Mapping[str, Sequence[object]]] = {"margin": (1.0, 2.0, 3.0, 5.0)}
    weight: float = 4.0
    margin: float = 3.5

    def check(self) -> None:
        require(self.weight >= 0, "weight cannot be negative")

    def learn(self, training: Training) -> None:
        statistics = training.statistics(on_sphere=True)
        self._learn_guard(statistics, hpm_metric(statistics, RIDGE)[0])

    def _learn_guard(self, statistics: ClassStatistics, whiten: Tensor) -> None:
        self.whiten, self.centres = whiten, statistics.means @ whiten
        rows = can_be_left_out(statistics).nonzero()[:, 0]
        wanted = max(SAMPLE_IMAGES, SAMPLE_DISTANCES // len(self.centres))
        if len(rows) > wanted:  # evenly through the classes
            rows = rows[statistics.index[rows].argsort(stable=True)]
            rows = rows[torch.arange(wanted, device=rows.device) * len(rows) // wanted]
        distances, _ = left_out(statistics, self.whiten, self.centres, rows)
        self.mean, self.scale = standardisation(log_distance(distances))

    def _guard(self, vectors: Tensor) -> Tensor:
        distance = squared_distances(unit(vectors.double()) @ self.whiten, self.centres).amin(1)
        return self.weight * ((log_distance(distance) - self.mean) * self.scale - self.margin).clamp(min=0)

    def forward(self, features: Tensor, logits: Tensor) -> Tensor:
        return _log_odds_against(logits.double()) + self._guard(features)


@register_detector
class GuardedOdds(GuardedMSP):
    """`T log_odds(logits / T) + cosine_weight * max(floor - cos, 0) + guard`, for a whitened head.

    The temperature `T` lets more classes than the runner-up count. `cos` is the largest cosine of the features to a
    class mean, which counts only for an image that resembles no class much. The guard is `guarded_msp`'s, on the
    features before they were whitened: that step scales every image to one length, however far away it was.
    """

    name = "guarded_odds"
    sweep = {"temperature": (1.0, 2.0, 4.0), "floor": (0.0, 0.33, 0.5)}
    weight: float = 2.0
    temperature: float = 2.0
    cosine_weight: float = 20.0
    floor: float = 0.33

    def check(self) -> None:
        require(min(self.weight, self.cosine_weight) >= 0, "the weights cannot be negative")
        require(self.temperature > 0, "the temperature must be positive")

    def learn(self, training: Training) -> None:
        statistics = training.statistics(on_sphere=True, of="unwhitened")
        need(statistics.mean_variance > 0, NO_COVARIANCE)
        self._learn_guard(statistics, statistics.hpm_whitening())
        self.directions = unit(training.statistics(on_sphere=True).means)

    def forward(self, features: Tensor, logits: Tensor, unwhitened: Tensor) -> Tensor:  # type: ignore[override]
        odds = self.temperature * _log_odds_against(logits.double() / self.temperature)
        cosines = (unit(features.double()) @ self.directions.T).amax(1)
        return odds + self.cosine_weight * (self.floor - cosines).clamp(min=0) + self._guard(unwhitened)


def _log_odds_against(logits: Tensor) -> Tensor:
    """Return `log((1 - p) / p)` of the largest softmax probability, without rounding `p` to 1."""
    gaps = logits - logits.amax(1, keepdim=True)
    is_top = torch.arange(logits.shape[1], device=logits.device) == logits.argmax(1, keepdim=True)
    return torch.where(is_top, 0, gaps.exp()).sum(1).clamp(min=1e-30).log()


def log_distance(distances: Tensor) -> Tensor:
    return distances.clamp(min=1e-3).log()


def hpm_metric(statistics: ClassStatistics, relative_ridge: float) -> tuple[Tensor, Tensor]:
    """Return HPM's whitening matrix, and the whitened class means."""
    need(statistics.mean_variance > 0, NO_COVARIANCE)
    whiten = whitening(*statistics.pooled_spectrum, relative_ridge * statistics.mean_variance)
    return whiten, statistics.means @ whiten


def standardisation(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean of each column, and the factor that gives it deviation 1; a constant column's is 0."""
    deviation = values.std(0)
    return values.mean(0), torch.where(deviation > 1e-9, 1 / deviation, 0)
