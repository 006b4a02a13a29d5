"""Times the default schedules beside those that `op.tune` finds, forward and backward, in a Markdown table."""

import os
import statistics
import tempfile

from speed import DIRECTIONS, case_parser, chosen_cases, copies, trained_arrays

from opwright import tuning
from opwright.call.invocation import Invocation


def changes(choices):
    return " ".join(f"{name}{step:+}" for name, step in choices._asdict().items() if step)


def measure(case, budget, report=lambda *_: None):
    """An outcome for each direction. Its times come from a race that is run after the winner is picked."""
    args = copies(case.args)
    for array in trained_arrays(case, args):
        array.requires_grad_()
    return tuning.outcomes(Invocation(case.op, args, {}), budget, report)


def row(name, found):
    cells = [
        f"{each.default * 1e6:.1f} | {each.tuned * 1e6:.1f} | {each.default / each.tuned:.2f} | {changes(each.choices)}"
        for each in found.values()
    ]
    return f"| `{name}` | {' | '.join(cells)} |"


def summarise(records):
    for direction in DIRECTIONS:
        ratios = {name: each.default / each.tuned for name, found in records.items() if (each := found.get(direction))}
        if ratios:
            mean, worst = statistics.geometric_mean(ratios.values()), max(ratios, key=ratios.get)
            print(f"- {direction}, default over tuned: geometric mean {mean:.3f}, worst {ratios[worst]:.2f} ({worst})")


def main():
    parser = case_parser(__doc__)
    parser.add_argument("--seconds", type=float, default=30, help="the time budget of each case")
    options = parser.parse_args()
    cases = chosen_cases(parser, options)
    print(f"| Case |{''.join(f' {each.title()} | Tuned | Ratio | Choices |' for each in DIRECTIONS)}")
    print("|---|" + "---:|---:|---:|---|" * 2)
    records = {}
    for name, make in cases.items():
        case = make()
        if not hasattr(case.op, "tune"):
            print(f"| `{name}` | left out: it is a function around ops |")
            continue
        records[name] = measure(case, options.seconds)
        print(row(name, records[name]), flush=True)
    print()
    summarise(records)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:  # or the winners would serve the other benchmarks
        os.environ["OPWRIGHT_CACHE_DIR"] = cache
        main()
