"""Operations on symmetric matrices. A packed matrix is its lower triangle, row by row.

Each operation processes one band of rows at a time, which fits the CPU cache and skips the upper
triangle.
"""

import math
from collections.abc import Iterator

import numpy as np

from opl.trainers.core.model import Array

_BAND_ROW_COUNT = 64


def add_outer_products(packed: Array, rows: Array, sign: int = 1) -> None:
    """Add `rows.T @ rows` to `packed` in place, or subtract it if `sign` is -1."""
    for band, packed_span, lower_mask in _iter_bands(rows.shape[1]):
        packed[packed_span] += (sign * rows[:, band].T @ rows[:, : band.stop])[lower_mask]


def compute_triangle_side(size: int) -> int:
    """Return the width of the matrix whose packed form has `size` values."""
    return math.isqrt(2 * size)


def unpack_symmetric(packed: Array, width: int) -> Array:
    """Expand `packed` to a float32 (width, width) matrix."""
    matrix = np.empty((width, width), np.float32)
    for band, packed_span, lower_mask in _iter_bands(width):
        matrix[band, : band.stop][lower_mask] = packed[packed_span]
        matrix[: band.start, band] = matrix[band, : band.start].T
        diagonal_block = matrix[band, band]
        matrix[band, band] = np.where(lower_mask[:, band], diagonal_block, diagonal_block.T)
    return matrix


def solve_symmetric(rows: Array, matrix: Array) -> Array:
    """Multiply `rows` by the inverse of `matrix`, using a blocked Cholesky factorisation.

    numpy's own solvers copy to float64, and take four times as long.
    """
    factor = np.empty_like(matrix)
    block_inverses = []  # of the factor's diagonal blocks
    bands = [band for band, _, _ in _iter_bands(len(matrix))]
    for band in bands:
        solved, remaining = slice(band.start), slice(band.start, None)
        panel = matrix[remaining, band] - factor[remaining, solved] @ factor[band, solved].T
        try:
            block_inverses.append(np.linalg.inv(np.linalg.cholesky(panel[: panel.shape[1]])))
        except np.linalg.LinAlgError:  # a peer's scatter need not be positive definite
            return np.linalg.solve(matrix, rows.T).T
        factor[remaining, band] = panel @ block_inverses[-1].T
    result = rows.astype(matrix.dtype)
    for band, inverse in zip(bands, block_inverses, strict=True):  # forward substitution
        solved = slice(band.start)
        result[:, band] = (result[:, band] - result[:, solved] @ factor[band, solved].T) @ inverse.T
    for band, inverse in zip(bands[::-1], block_inverses[::-1], strict=True):  # back substitution
        solved = slice(band.stop, None)
        result[:, band] = (result[:, band] - result[:, solved] @ factor[solved, band]) @ inverse
    return result


def _iter_bands(width: int) -> Iterator[tuple[slice, slice, Array]]:
    """Yield each band's rows, its span in the packed matrix, and its lower-triangle mask."""
    for start in range(0, width, _BAND_ROW_COUNT):
        stop = min(start + _BAND_ROW_COUNT, width)
        packed_span = slice(start * (start + 1) // 2, stop * (stop + 1) // 2)
        yield slice(start, stop), packed_span, np.tri(stop - start, stop, start, bool)
