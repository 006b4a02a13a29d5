import os

import pytest

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax

jax.config.update("jax_num_cpu_devices", 4)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """Puts JAX's new arrays on each device in turn."""
    try:
        found = jax.devices(request.param)[0]
    except RuntimeError:
        pytest.skip("this JAX has no CUDA backend")
    with jax.default_device(found):
        yield request.param
