"""Single-threaded matrix products.

The models' products are too small to benefit from BLAS's thread pool, whose idle threads busy-wait and double the CPU
time. The thread count is process-wide, so the library never changes it: it keeps each product below the size at which
OpenBLAS uses threads. Commands own their process, and also set the limit.
"""

from contextlib import AbstractContextManager
from functools import cache

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

# OpenBLAS uses its thread pool from 2**19 multiply-adds, or from 460,800 for a matrix-vector product.
MAX_MULTIPLY_ADDS = 460_000
# With more columns, a block would have so few rows that packing the weights would dominate its cost.
_BLOCK_COLUMN_COUNT = 64

# Creating a controller scans every loaded library, which takes milliseconds.
_get_controller = cache(ThreadpoolController)


def multiply_matrices[T: np.floating](left: NDArray[T], right: NDArray[T], out: NDArray[T] | None = None) -> NDArray[T]:
    """Return `left @ right` for two 2-D arrays, computed in blocks of at most `MAX_MULTIPLY_ADDS`.

    Args:
        left: The inputs, one per row.
        right: The weights.
        out: A C-contiguous array for the result.
    """
    if len(left) * right.size <= MAX_MULTIPLY_ADDS:
        product: NDArray[T] = left.dot(right, out)
        return product
    if out is None:
        out = np.empty((len(left), right.shape[1]), np.result_type(left, right))
    for start in range(0, right.shape[1], _BLOCK_COLUMN_COUNT):
        columns = slice(start, start + _BLOCK_COLUMN_COUNT)
        weights = right[:, columns]
        block_row_count = MAX_MULTIPLY_ADDS // weights.size // 8 * 8 or 1  # The kernels process 8 rows at a time.
        end = len(left) - len(left) % block_row_count
        blocks = out[:end, columns].reshape(-1, block_row_count, weights.shape[1], copy=False)
        np.matmul(left[:end].reshape(-1, block_row_count, len(right)), weights, out=blocks)
        np.matmul(left[end:], weights, out=out[end:, columns])
    return out


def limit_blas_threads() -> AbstractContextManager[object]:
    """Limit BLAS to one thread in the whole process, until the returned context exits. Only commands call this."""
    limit: AbstractContextManager[object] = _get_controller().limit(limits=1, user_api="blas")
    return limit
