"""Relative Mahalanobis on the sphere (Müller and Hein, 2025)."""

from ltood.detectors.registry import register_detector
from ltood.detectors.scores.mahalanobis import RMDS


@register_detector
class SphereRMDS(RMDS):
    """`rmds` of the features' directions."""

    name = "rmds_pp"
    on_sphere = True
