from contextlib import nullcontext

import pytest

pytest.importorskip("pyro.infer", reason="needs the pyro extra")

import torch

from pp_bounded.pyro._backend import seeded


def test_seeding_forks_the_generators_of_apples_device(monkeypatch):
    forked = []

    def fork_rng(devices, device_type):
        forked.append((list(devices), device_type))
        return nullcontext()

    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("mps"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    monkeypatch.setattr(torch.random, "fork_rng", fork_rng)
    with seeded(0):
        assert forked == [([0], "mps")]
