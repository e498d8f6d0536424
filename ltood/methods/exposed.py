"""What the methods that train on auxiliary outliers share."""

from typing import Any

from ltood.data.loading.loaders import Needs
from ltood.methods.base import Method


class ExposedMethod(Method):
    """A method that trains on auxiliary outliers, unless it is told not to."""

    def __init__(self, use_aux: bool = True, aux_pool: int | None = None, **kwargs: Any) -> None:
        """Outlier exposure.

        Args:
            use_aux: False drops everything that touches auxiliary images.
            aux_pool: Use only the first so many of data.aux.
        """
        super().__init__(**kwargs)
        self.uses_aux = use_aux
        self.aux_pool = aux_pool

    @property
    def title(self) -> str:
        return super().title if self.uses_aux else f"{super().title}_no_oe"

    def exposed(self, views: int, outliers: int) -> Needs:
        """Return a need for so many views of each image, and for so many outliers unless `use_aux` is false."""
        return Needs(views, outliers if self.uses_aux else 0)
