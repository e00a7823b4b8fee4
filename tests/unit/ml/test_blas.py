import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from mentionflow.ml.blas import limit_blas_threads, multiply_matrices


def get_blas_thread_counts():
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}


@pytest.mark.parametrize(
    ("row_count", "inner_size", "column_count"),
    [(0, 8, 8), (5, 8, 3), (1001, 100, 150), (112, 128, 64), (30_000, 19, 1), (3, 8000, 64), (1, 5000, 130)],
)
def test_multiply_matrices_matches_matmul(row_count, inner_size, column_count):
    rng = np.random.default_rng(0)
    # Small integers, whose sums are exact in any order.
    left = rng.integers(-8, 8, (row_count, inner_size)).astype(np.float32)
    right = rng.integers(-8, 8, (inner_size, column_count)).astype(np.float32)
    out = np.full((row_count, column_count), np.nan, np.float32)
    multiply_matrices(left, right, out)
    np.testing.assert_array_equal(out, left @ right, strict=True)
    np.testing.assert_array_equal(multiply_matrices(left, right), out, strict=True)


def test_limit_blas_threads_restores_thread_count():
    with threadpool_limits(2, "blas"):
        original_counts = get_blas_thread_counts()
        with limit_blas_threads():
            assert 1 in get_blas_thread_counts()
        assert get_blas_thread_counts() == original_counts == {2}
