import numpy as np
import pytest
import torch

from fedplat.core.errors import RunError
from fedplat.core.serialization import load_values, save_values


def test_every_layout_and_type_comes_back_through_the_safetensors_library(tmp_path):
    grid = torch.arange(12.0).view(3, 4)
    kinds = (torch.bool, torch.int8, torch.bfloat16, torch.float16, torch.int64, torch.float64, torch.complex64)
    tensors = [grid.T, grid[1, 1], grid[:1, 2], grid[:0], grid[0, :1].expand(3), *(grid[:, 1].to(k) for k in kinds)]
    arrays = [np.arange(6, dtype=np.uint16).reshape(2, 3).T, np.array(2.5), np.zeros((0, 2)), np.arange(3)[::-1]]
    save_values(path := tmp_path / "values", {"tensors": tensors, "arrays": arrays, "bytes": (b"", b"abc")}, 1)
    found = load_values(path, 1, "file", torch.device("cpu"))
    torch.testing.assert_close(found["tensors"], tensors, rtol=0, atol=0)
    for ours, theirs in zip(found["arrays"], arrays, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    assert found["bytes"] == (b"", b"abc")
    with pytest.raises(RunError, match="type object"):
        save_values(path, {"array": np.array([None])}, 1)
