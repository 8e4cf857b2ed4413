from types import SimpleNamespace

import jax

from pp_bounded.experiments._benchmark import fits
from pp_bounded.experiments._data import LabeledImages


def test_training_undoes_a_worse_epoch_slows_down_and_ends_at_the_second(monkeypatch):
    calls, nlls = [], {1: 0.5, 2: 0.6, 3: 0.4, 4: 0.3, 5: 0.35}

    def train(*_, start, learning_rate, **__):
        calls.append((start, learning_rate))
        return len(calls)

    monkeypatch.setattr(fits, "train", train)
    monkeypatch.setattr(fits, "predict", lambda model, mode, *_, **__: mode)
    metrics = lambda mode, y: SimpleNamespace(nll=nlls[mode])  # noqa: E731
    monkeypatch.setattr(fits.ev, "classification_metrics", metrics)
    data = LabeledImages(None, None)
    assert fits.train_until_converged(None, data, data, jax.random.key(0), 30) == (4, 5)
    assert calls == [(None, 0.005), (1, 0.005), (1, 0.00125), (3, 0.00125), (4, 0.00125)]
