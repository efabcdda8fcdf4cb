import pytest
import torch

from neuromtl.kernels.algebra import compute_gram, multiply_matrices


@pytest.mark.parametrize("layout", ["contiguous", "transposed", "strided"])
@pytest.mark.parametrize("is_thin", [False, True])
def test_a_large_product_equals_the_reference_product(layout, is_thin):
    values = torch.randn(2, 300, 300, generator=torch.Generator().manual_seed(0))
    left, right = {"contiguous": values, "transposed": values.mT, "strided": values[:, 7:, 7:]}[layout]
    torch.testing.assert_close(
        multiply_matrices(left, right, is_thin).double(), left.double() @ right.double(), rtol=0, atol=2e-4
    )


@pytest.mark.parametrize("shape", [(40, 7), (7, 40)])
def test_a_float32_matrix_is_upcast_block_by_block_without_loss(shape, monkeypatch):
    monkeypatch.setattr("neuromtl.kernels.algebra.CACHED_VALUES", 50)
    generator = torch.Generator().manual_seed(0)
    left, right = (
        torch.randn(3, shape[0], generator=generator, dtype=torch.float64),
        torch.randn(shape, generator=generator),
    )
    torch.testing.assert_close(multiply_matrices(left, right), left @ right.double(), rtol=0, atol=1e-13)


@pytest.mark.parametrize("row_count", [1, 191, 192, 500])
@pytest.mark.parametrize("thread_count", [1, 2])
def test_a_gram_matrix_from_blocks_equals_the_full_product(row_count, thread_count, monkeypatch):
    monkeypatch.setattr("neuromtl.kernels.algebra._HAS_ONEDNN", False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_count)
    x = torch.randn(row_count, 70, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(compute_gram(x.split(32, 1)), x @ x.T)
