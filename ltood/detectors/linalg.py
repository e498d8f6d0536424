"""Linear algebra that several detectors and the geometry diagnostics share."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

import torch
from torch import Tensor

CHUNK = 1024  # rows at a time, so that memory does not grow with the number of images
MAX_KEPT_BYTES = 1 << 28  # of the per-class eigenvectors that one `ClassStatistics` keeps for the next detector
BLOCK = 128  # columns at a time in a scatter matrix


def unit(x: Tensor) -> Tensor:
    """Scale each row to length 1. A zero vector has no direction and stays zero."""
    return x / length(x)[:, None]


def length(x: Tensor) -> Tensor:
    """Return each row's norm, kept above 0 so that it is safe to divide by."""
    return torch.linalg.vector_norm(x, dim=1).clamp(min=1e-30)


def energy(logits: Tensor) -> Tensor:
    """Return minus each row's logsumexp, in float64."""
    top = logits.amax(1, keepdim=True)
    return -(top[:, 0].double() + (logits - top).exp_().sum(1).double().log())


def rows_at_once(classes: int) -> int:
    """Return how many rows to set against all classes at a time, so that the result stays near 16 MB."""
    return min(CHUNK, max((1 << 21) // classes, 64))


def against_bank(compare: Callable[..., Tensor], bank: Tensor, *queries: Tensor) -> Tensor:
    """Call `compare(*queries)` a few rows at a time, as it sets each row against every row of `bank`."""
    if torch.compiler.is_exporting():  # an exported graph has no loop over its batch
        return compare(*queries)
    rows = max((1 << 22) // len(bank), 256)
    return torch.cat([compare(*parts) for parts in zip(*(query.split(rows) for query in queries), strict=True)])


def scatter(chunks: Iterable[Tensor]) -> Tensor:
    """Sum the outer products of all rows. The sum is symmetric, so blocks above the diagonal are not computed."""
    total = None
    for chunk in chunks:
        width = chunk.shape[1]
        total = chunk.new_zeros(width, width) if total is None else total
        for end in range(width, 0, -BLOCK):
            rows = slice(max(end - BLOCK, 0), end)
            total[rows, :end].addmm_(chunk[:, rows].T, chunk[:, :end])
    assert total is not None
    return total.tril() + total.tril(-1).T


def principal(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return a scatter matrix's eigenvalues, largest first, and their vectors as columns; rounding noise is 0."""
    values, vectors = torch.linalg.eigh(matrix)
    noise = values[-1].clamp(min=0) * len(values) * torch.finfo(values.dtype).eps
    return (values * (values > noise)).flip(0), vectors.flip(1)


def whitening(values: Tensor, vectors: Tensor, ridge: float = 0) -> Tensor:
    """Return `A` with `|x A|^2 = x^T (S + ridge I)^+ x`, from the eigenvalues and eigenvectors of `S`."""
    kept = values + ridge > 0
    return vectors[:, kept] * (values[kept] + ridge).rsqrt()


def squared_distances(x: Tensor, centres: Tensor) -> Tensor:
    """Return the squared distances (N, K) between the rows of `x` (N, d) and those of `centres` (K, d)."""
    return torch.addmm(centres.square().sum(1), x, centres.T, alpha=-2).add_(x.square().sum(1, keepdim=True))


class ClassStatistics:
    """Means and residuals in float64, of the features or of their directions, for the classes present."""

    def __init__(self, features: Tensor, labels: Tensor, on_sphere: bool) -> None:
        self.features = features
        self.on_sphere = on_sphere
        self.classes, self.index, self.counts = labels.unique(return_inverse=True, return_counts=True)
        sums = features.new_zeros(len(self.classes), features.shape[1], dtype=torch.float64)
        for chunk, index in zip(features.split(CHUNK), self.index.split(CHUNK), strict=True):
            sums.index_add_(0, index, self.mapped(chunk))
        self.means = sums / self.counts[:, None]
        self.freedom = max(len(features) - len(self.classes), 1)
        self._class_spectra: list[tuple[Tensor, Tensor]] | None = None
        self._class_eigenvalues: list[Tensor] | None = None

    def mapped(self, features: Tensor) -> Tensor:
        """Return a float64 copy of the features, or of their directions."""
        rows = features.to(torch.float64, copy=True)
        return rows.div_(length(rows)[:, None]) if self.on_sphere else rows

    def residuals(self) -> Iterable[Tensor]:
        for chunk, index in zip(self.features.split(CHUNK), self.index.split(CHUNK), strict=True):
            yield self.mapped(chunk).sub_(self.means[index])

    def residuals_by_class(self) -> Iterable[Tensor]:
        members = self.index.argsort(stable=True).split(self.counts.tolist())
        return (self.mapped(self.features[rows]) - mean for rows, mean in zip(members, self.means, strict=True))

    @cached_property
    def within_scatter(self) -> Tensor:
        """The sum (d, d) of the residuals' outer products."""
        return scatter(self.residuals())

    @cached_property
    def pooled_spectrum(self) -> tuple[Tensor, Tensor]:
        """The eigenvalues of the pooled covariance (divisor N - K), largest first, and their vectors as columns."""
        return principal(self.within_scatter / self.freedom)

    def hpm_whitening(self) -> Tensor:
        """Return a matrix that whitens the pooled covariance plus its mean eigenvalue, with no eigenvectors."""
        covariance = self.within_scatter / self.freedom
        identity = torch.eye(len(covariance), dtype=covariance.dtype, device=covariance.device)
        factor = torch.linalg.cholesky(covariance + covariance.diagonal().mean().clamp(min=1e-12) * identity)
        return torch.linalg.solve_triangular(factor, identity, upper=False).T

    @cached_property
    def mean_variance(self) -> float:
        """The pooled covariance's mean eigenvalue: the scale that a ridge is measured against."""
        return sum(float(r.square_().sum()) for r in self.residuals()) / self.freedom / self.features.shape[1]

    @cached_property
    def overall_mean(self) -> Tensor:
        return self.counts.double() @ self.means / len(self.features)

    @cached_property
    def total_covariance(self) -> Tensor:
        """The covariance (d, d) of all rows about `overall_mean`, with divisor N."""
        between = (self.means - self.overall_mean) * self.counts.double().sqrt()[:, None]
        return (self.within_scatter + between.T @ between) / len(self.features)

    def class_spectra(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield, for each class, the non-zero eigenvalues of its covariance and their vectors as rows."""
        if self._class_spectra is not None:
            yield from self._class_spectra
            return
        width = self.means.shape[1]
        is_small = 8 * width * int(self.counts.clamp(max=width).sum()) <= MAX_KEPT_BYTES
        spectra = []
        eigenvalues = []
        for residuals in self.residuals_by_class():
            values, vectors = low_rank(residuals)
            eigenvalues.append(values)
            if is_small:
                spectra.append((values, vectors))
            yield values, vectors
        self._class_eigenvalues = eigenvalues
        self._class_spectra = spectra or None

    def class_eigenvalues(self) -> list[Tensor]:
        """Return the non-zero eigenvalues of each class's covariance, largest first."""
        return self._class_eigenvalues or [values for values, _ in self.class_spectra()]


def low_rank(residuals: Tensor) -> tuple[Tensor, Tensor]:
    """Return the non-zero eigenvalues of one class's covariance, and their vectors as rows."""
    count, width = residuals.shape
    values, vectors = principal(residuals @ residuals.T if count < width else residuals.T @ residuals)
    rank = min(int((values > 0).sum()), count - 1)
    rows = vectors[:, :rank].T
    if count < width:
        rows = unit(rows @ residuals)
    return values[:rank] / max(count - 1, 1), rows
