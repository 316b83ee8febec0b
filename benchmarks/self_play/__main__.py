"""The figures of docs/teams.md.

python -m benchmarks.self_play kuhn RUN [RUN ...]
python -m benchmarks.self_play cost [--base BASE] [--worlds N] [--repeats N]

`kuhn` gives the exact exploitability of runs of examples/kuhn_poker.toml. `cost` times four teams beside one.
"""

import argparse
import multiprocessing
from typing import Any

from benchmarks.self_play import cost, kuhn
from tribes_jax.terminal import aligned


def exploitabilities(options: argparse.Namespace) -> list[list[Any]]:
    strategies = {"uniform": kuhn.UNIFORM} | {run: kuhn.strategy_of(run) for run in options.runs}
    rows = ([name, kuhn.exploitability(own), kuhn.value(own)] for name, own in strategies.items())
    return [["player", "exploitability", "first player's reward"], *rows]


def costs(options: argparse.Namespace) -> list[list[Any]]:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        one, four = (
            pool.apply(cost.measure, (options.base, own, options.worlds, options.repeats))
            for own in (True, False)
        )
    return [
        ["", "shared", "separate", "ratio"],
        *([name, one[name], four[name], four[name] / one[name]] for name in one),
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    kinds = parser.add_subparsers(required=True)
    exact, timed = kinds.add_parser("kuhn"), kinds.add_parser("cost")
    exact.add_argument("runs", nargs="+")
    exact.set_defaults(table=exploitabilities)
    timed.add_argument("--base", default=cost.SMOL)
    timed.add_argument("--worlds", type=int, default=16)
    timed.add_argument("--repeats", type=int, default=3)
    timed.set_defaults(table=costs)
    options = parser.parse_args()
    print(*aligned(options.table(options)), sep="\n")
