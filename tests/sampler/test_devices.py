"""What a GPU needs, as far as a CPU can show it."""

import jax
import numpy as np
import pytest
from hosts import host_named
from targets import normal_mean

from pp_bounded import BoundedMALA, sample
from pp_bounded._ensemble.lockstep import Batched


def test_every_product_of_an_exact_step_asks_for_full_precision():
    matrix = np.eye(3) + 0.5
    kernel = BoundedMALA(potential_fn=lambda x: x @ matrix @ x)
    state = kernel.init(jax.random.key(0), 100, np.ones(3))
    text = jax.jit(kernel.sample).lower(state).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert len(products) > 5
    assert all("HIGHEST" in line for line in products)


def test_a_chain_stays_on_the_device_of_its_data():
    last = jax.devices()[-1]
    y = jax.device_put(np.ones(4, "f4"), last)
    idata = sample(normal_mean, y, key=jax.random.key(0), progress_bar=False)
    assert float(idata.posterior["mean"].mean()) == pytest.approx(1, abs=0.1)
    kernel = BoundedMALA(normal_mean)
    state = kernel.init(jax.random.key(0), 10, None, (y,))
    with jax.transfer_guard_device_to_host("disallow"):
        state = jax.jit(kernel.sample)(state, (y,))
    assert state.z["mean"].devices() == {last}


def test_on_an_accelerator_no_step_of_a_kept_draw_waits_for_the_host(monkeypatch):
    monkeypatch.setattr("pp_bounded._jax.lockstep.on_cpu", lambda: False)
    estimate, calls = Batched.estimate, []
    monkeypatch.setattr(Batched, "estimate", lambda *given: calls.append(1) or estimate(*given))

    def count(draws):
        calls.clear()
        options = {"num_warmup": 30, "num_samples": draws, "progress_bar": False}
        mean = sample(normal_mean, np.ones(4), seed=0, **options).posterior["mean"]
        assert float(mean.mean()) == pytest.approx(4 / 4.01, abs=4 * 0.5 / draws**0.5)
        return len(calls)

    assert count(1000) == count(4000)


def test_torchs_flat_vector_lies_where_most_parameters_do():
    torch = host_named("pyro").xp
    from pp_bounded.pyro._layout import Layout

    layout = Layout({"a_scale": torch.ones(()), "weights": torch.ones(9, device="meta")})
    assert layout.zeros().device.type == "meta"


def test_tf32_is_switched_off_for_an_exact_step_and_restored():
    torch = host_named("pyro").xp
    from pp_bounded.pyro._chain import full_precision

    def setting():
        cudnn = torch.backends.cudnn
        return cudnn.conv.fp32_precision == "tf32" if hasattr(cudnn, "conv") else cudnn.allow_tf32

    assert setting()
    with full_precision():
        assert not setting()
    assert setting()
