"""What only a fresh interpreter can show."""

import importlib.util
import subprocess
import sys

import pytest

SCRIPT = """
import sys

import pyro
import pyro.distributions as dist
import torch

import pp_bounded.evaluation
from pp_bounded.pyro import BoundedMALA


def model():
    pyro.sample("scale", dist.LogNormal(0.0, 1.0))
    x = pyro.sample("x", dist.Normal(0.0, 3.0))
    pyro.sample("y", dist.Normal(x**2, 0.5), obs=torch.tensor(4.0))


if __name__ == "__main__":
    # Pyro keeps a core for itself, so on two it would run the chains one after another.
    torch.multiprocessing.cpu_count = lambda: 3
    torch.set_num_threads(1)
    for context in ("fork", "spawn"):
        starts = {"scale": torch.zeros(2), "x": torch.tensor([-1.0, 1.0])}
        mcmc = pyro.infer.MCMC(
            BoundedMALA(model, beta=1), 10, 5, starts, 2, mp_context=context, disable_progbar=True
        )
        mcmc.run()
        assert len(mcmc.sampler.workers) == 2
        idata = pp_bounded.to_inference_data(mcmc)
        scale = idata.posterior["scale"].values
        assert scale.min() > 0 and (scale[0] != scale[1]).any()
        assert idata.center["x"].values.round().tolist() == [-2, 2]
        assert idata.sample_stats["lp"].shape == (2, 10)

    from pp_bounded import models
    from pp_bounded.models import torch as nets

    net, x, y = torch.nn.Linear(2, 2), torch.randn(80, 2), torch.randint(2, (80,))
    model = nets.as_model(net, prior=models.GaussianPrior(2.0))
    short = {"modes": net, "cycles": 1, "cycle_epochs": 1}
    idata = nets.sample_net(model, x, y, seed=0, **short)
    idata = nets.predict(model, nets.fine_tune(model, idata, x, y, seed=0, num_draws=1), x)
    pp_bounded.evaluation.entropy(idata)
    models.save(idata, "net.nc", model=model)
    models.load_predictor("net.nc", net)(x)
    print("jax" in sys.modules)
    # Last, because it needs ArviZ, whose 1.x imports JAX.
    assert not pp_bounded.diagnose(mcmc).shared_mode
"""


def python(*arguments, **options):
    command = [sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=900, **options)


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs the pyro extra")
def test_forked_and_spawned_chains_keep_their_own_starts_and_nothing_imports_jax(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = python("script.py", cwd=tmp_path)
    assert (done.returncode, done.stdout.strip()) == (0, "False"), done.stderr


@pytest.mark.parametrize("module", ["pp_bounded.pyro", "pp_bounded.models.torch"])
def test_without_the_extra_the_import_says_what_to_install(module, tmp_path):
    done = python("-c", f"import sys; sys.modules['torch'] = None; import {module}", cwd=tmp_path)
    assert 'pip install ".[pyro]"' in done.stderr.splitlines()[-1]
