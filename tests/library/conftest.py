import pytest


@pytest.fixture(autouse=True)
def _same_random_inputs():
    import torch

    torch.manual_seed(0)
