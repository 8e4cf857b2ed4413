"""Many independent Gaussian coordinates give each moment to about 1% from a short chain."""

import numpy as np
import pytest
from scipy.stats import chi2

from pp_bounded._sampler import langevin

STEPS = 10


@pytest.fixture(params=["jax", "torch"])
def run(request):
    """Offsets after each block of a chain on ½ Σ precision · (x − mean)², and its reflections."""
    if request.param == "jax":
        import jax

        from pp_bounded._jax.backend import JAX as backend

        compiled, array = jax.jit, lambda values: jax.numpy.asarray(values, "float32")
    else:
        torch = pytest.importorskip("torch", reason="needs the pyro extra")
        from pp_bounded.pyro._backend import backend_for

        backend = backend_for(torch.float32, torch.device("cpu"))
        compiled, array = lambda f: f, lambda values: torch.tensor(values, dtype=torch.float32)

    def run(precision, mean, blocks, squares=None, moving=1.0, **tuning):
        generator, size = np.random.default_rng(0), len(precision)
        step_size = langevin.default_step_size(tuning.get("batch_noise", 0))
        tuning = langevin.Tuning(step_size, moving=array(moving * np.ones(size)), **tuning)
        spread = np.sqrt(tuning.batch_noise * precision)
        state = langevin.at_rest(backend.xp, array(precision if squares is None else squares))
        precision, mean = array(precision), array(mean)

        @compiled
        def advance(state, noise, errors):
            def potential(x, step):
                return (precision * (x - mean) ** 2).sum() / 2, precision * (x - mean) + errors[
                    step
                ]

            return langevin.advance(backend, potential, tuning, state, noise, STEPS)

        offsets, contacts = [], 0
        for _ in range(blocks):
            # As over a pass through the rows, the batches' errors cancel.
            errors = np.kron(generator.normal(size=(STEPS // 2, size)), [[1], [-1]]) * spread
            state, info = advance(state, array(generator.normal(size=size)), array(errors))
            offsets.append(np.asarray(state.offset))
            contacts += float(info.contacts)
        return np.array(offsets), contacts

    return run


@pytest.mark.parametrize(("temperature", "batch_noise"), [(1.0, 0.0), (0.1, 0.0), (1.0, 1.0)])
def test_a_gaussian_of_very_unlike_widths_is_sampled(run, temperature, batch_noise):
    precision = np.geomspace(1, 1e6, 2000)
    options = {"temperature": temperature, "batch_noise": batch_noise}
    offsets, _ = run(precision, precision**-0.5, 400, **options)
    white = (offsets[200:] * np.sqrt(precision) - 1) / np.sqrt(temperature)
    for half in np.split(white, 2, axis=1):
        assert half.mean() == pytest.approx(0, abs=0.02)
        # The metric follows the chain's own gradients, which biases an sd by a few percent.
        assert half.std() == pytest.approx(1, abs=0.08)


def test_inside_a_wall_the_gaussian_is_truncated(run):
    size, radius = 10, 2.5
    offsets, contacts = run(np.ones(size), np.zeros(size), 2000, radius=radius)
    squared = np.sum(offsets[100:] ** 2, axis=1)
    assert contacts > 100
    assert squared.max() <= radius**2 * (1 + 1e-5)
    # By batch means of a chain ten times as long, the standard error is 0.09.
    truth = size * chi2.cdf(radius**2, size + 2) / chi2.cdf(radius**2, size)
    assert squared.mean() == pytest.approx(truth, abs=0.3)


def test_a_chain_that_knows_nothing_of_a_sharp_posterior_does_not_blow_up(run):
    moving = np.array([1.0, 1.0, 0.0])
    offsets, _ = run(np.full(3, 1e10), np.ones(3), 50, np.zeros(3), moving)
    assert np.abs(offsets).max() < 10
    assert offsets[:, :2].all()
    assert not offsets[:, 2].any()
