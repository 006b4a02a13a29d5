"""What the backward pass takes from the forward pass, and accumulation into ranges that the data chooses."""

import programs
import pytest
import torch

import opwright as ow
from opwright.transform import ranges


@ow.op("n d, m, m -> m d")
def weighted_windows(values, starts, stops):
    out = ow.empty((len(starts), values.shape[1]))
    for s in ow.foreach(len(starts)):
        rows = values[starts[s] : stops[s]]
        out[s] = ow.sum(ow.where(rows > 0, rows * ow.arange(len(rows))[:, None], 0), axis=0)
    return out


WINDOWS = {
    "adjacent": ([0, 0, 3, 20], [0, 3, 20, 33]),
    "rows left at both ends": ([4, 9, 9, 11], [9, 9, 11, 25]),
    "past the ends": ([-50, 9, 40, 50], [9, 40, 50, 60]),
    "gaps": ([0, 5, 10, 20], [3, 9, 15, 33]),
    "overlaps": ([0, 2, 10, 0], [12, 9, 33, 33]),
    "back to front": ([9, 20, 5, 12], [20, 5, 12, 33]),
    "all empty": ([7, 7, 7, 7], [7, 7, 7, 7]),
}


def test_ranges_of_rows_get_their_gradient_however_they_lie(target, monkeypatch):
    monkeypatch.setattr(ranges, "LEAST_ELEMENTS", 0)
    monkeypatch.setattr(ranges, "FILLERS", 9)
    monkeypatch.setattr(ranges, "LONG_RANGE", 1)
    values, seed = torch.randn(33, 12, requires_grad=True), torch.randn(10, 12)
    for name, (starts, stops) in WINDOWS.items():
        ends = starts + stops[-1:] * 6, stops + stops[-1:] * 6  # too many to unroll
        args = values, *torch.tensor(ends)
        parts = [values[start:stop] for start, stop in zip(*ends, strict=True)]
        plain = torch.stack([(part.relu() * torch.arange(len(part))[:, None]).sum(0) for part in parts])
        got, want = (torch.autograd.grad(out, values, seed) for out in (weighted_windows(*args), plain))
        torch.testing.assert_close(got, want, msg=name)
    assert target != "cpu" or "reducing and" in weighted_windows.explain(*args)


def test_adjacent_ranges_are_only_looked_for_in_large_arrays():
    for rows, tested in ((1 << 10, False), (1 << 16, True)):
        text = programs.segment_sum.explain(torch.empty(rows, 64), torch.zeros(100, dtype=torch.int64))
        assert ("reducing and" in text) == tested


def hidden_markov(emissions, moves):
    table = ow.empty_like(emissions)
    table[0] = emissions[0]
    for t in range(1, len(emissions)):
        for state in ow.foreach(len(moves)):
            stay = table[t - 1, state]
            table[t, state] = emissions[t, state] + ow.logaddexp(stay, table[t - 1, state - 1] + moves[state])
    return table


def plain_hidden_markov(emissions, moves):
    rows = [emissions[:, 0]]
    for row in emissions.unbind(1)[1:]:
        rows.append(row + torch.logaddexp(rows[-1], rows[-1].roll(1, 1) + moves))
    return torch.stack(rows, 1)


@ow.op("... t s, s -> ...")
def last_entry(emissions, moves):
    return hidden_markov(emissions, moves)[-1, 0]


@ow.op("... t s, s -> ...")
def row_totals(x, weight):
    total = 0.0
    for t in ow.foreach(len(x)):
        total += ow.square(ow.sum(x[t] * weight))
    return total


@pytest.mark.parametrize(
    ("op", "plain", "shapes"),
    [
        (last_entry, lambda *args: plain_hidden_markov(*args)[:, -1, 0], [(2, 11, 9)]),
        (ow.op("... t s, s -> ... t s")(hidden_markov), plain_hidden_markov, []),
        (row_totals, lambda x, weight: (x @ weight).square().sum(1), [(2, 11)]),
    ],
    ids=["a table", "a table that is returned", "a value for each row"],
)
def test_what_is_saved(op, plain, shapes):
    args = torch.randn(2, 11, 9, requires_grad=True), torch.randn(9, requires_grad=True)
    out = op(*args)
    known = {each.data_ptr() for each in (*args, out)}
    assert len(out.grad_fn.saved_tensors) == 3
    assert [each.shape for each in out.grad_fn.saved_tensors if each.data_ptr() not in known] == shapes
    seed = torch.randn_like(out)
    got, want = (torch.autograd.grad(each, args, seed) for each in (out, plain(*args)))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


@ow.op("... n, ... -> ... n")
def ones_between(x, centre):
    out = ow.zeros_like(x)
    for i in range(max(int(centre) - 2, 0), min(int(centre) + 2, len(x))):
        out[i] = 1
    return out


def test_a_range_with_ends_from_floats():
    centres = torch.tensor([1, 5, -1e18, 1e18, 11])
    assert ones_between(torch.zeros(5, 10), centres).sum(1).tolist() == [3, 4, 0, 0, 1]
