import sys

import pytest


@pytest.fixture(autouse=True)
def _one_thread_and_one_seed(monkeypatch):
    """Chains run one after another whatever the machine, so that the draws are the same."""
    if (torch := sys.modules.get("torch")) is None:
        return
    monkeypatch.setattr("torch.multiprocessing.cpu_count", lambda: 1)
    torch.set_num_threads(1)
    torch.manual_seed(0)
