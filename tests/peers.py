"""Compares an op with a peer in PyTorch."""

import torch


def assert_like_peer(op, peer, *args, tolerance=2e-5, trained=None, peer_device="cpu", **options):
    """Both get copies of the arguments, and agree on the outputs and on the gradients under random seeds.

    `trained` lists the positions of the arguments that get a gradient: by default, all float tensors.
    The op runs on host tensors, so under the `target` fixture it runs on each target.
    """
    if trained is None:
        trained = [k for k, each in enumerate(args) if torch.is_tensor(each) and each.is_floating_point()]
    got, want = _run(op, args, options, trained, "cpu"), _run(peer, args, options, trained, peer_device)
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance, equal_nan=True, check_device=False)


def _run(function, args, options, trained, device):
    args = [each.to(device, copy=True) if torch.is_tensor(each) else each for each in args]
    inputs = [args[k].requires_grad_() for k in trained]
    result = function(*args, **options)
    outputs = list(result) if isinstance(result, tuple | list) else [result]
    found = {"outputs": [each.detach().clone() for each in outputs]}
    if inputs and (floats := [each for each in outputs if each.is_floating_point()]):
        generator = torch.Generator().manual_seed(0)
        seeds = [torch.randn(each.shape, generator=generator).to(each) for each in floats]
        found["gradients"] = torch.autograd.grad(floats, inputs, seeds, materialize_grads=True)
    return found
