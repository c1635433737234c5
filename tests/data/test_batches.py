import pytest
import torch
from torch.utils.data import TensorDataset
from torch.utils.data._utils.collate import default_collate_fn_map

from trainloop import SeededLoader


@pytest.mark.parametrize("make", [TensorDataset, lambda rows: list(zip(rows))])
def test_an_extended_default_collate_is_honoured(make, monkeypatch):
    monkeypatch.setitem(default_collate_fn_map, torch.Tensor, lambda rows, **_: sum(rows))
    (batch,) = SeededLoader(make(torch.arange(4)), 4)
    assert batch[0].tolist() == 6
