import os

import pytest
import torch

from tests.checkpoint import servers

# The tests run side by side, and their models are too small to gain from threads.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MRPC_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    # No test may reach a cloud, or look for one's credentials. Nothing listens on this port.
    for name, value in servers.environment(port=1).items():
        monkeypatch.setenv(name, value)
