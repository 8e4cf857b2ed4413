import pytest
from back_ends import Jax, Torch


@pytest.fixture(scope="module", params=[Jax, Torch], ids=["jax", "torch"])
def nets(request):
    """Each back end in turn."""
    return request.param()
