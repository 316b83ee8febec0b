"""`tribes replay`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from tribes_jax.cli.flags import Parser, parse_with_config
from tribes_jax.errors import InputError
from tribes_jax.jobs.config import Config


def main(argv: Sequence[str]) -> None:
    parser = Parser("replay", "Watch a held-out episode: an HTML page, a GIF or JSON.")
    add = parser.add_argument
    add(
        "run",
        nargs="?",
        metavar="RUN",
        help="A run folder, FOLDER@N, an export, a PEFT folder or a scripted player's name.",
    )
    add("--out", required=True, metavar="FILE", help="The file to write: .html, .gif or .json.")
    add("--seats", nargs="+", metavar="SEAT", help="For each team, a RUN or a scripted player's name.")
    parser.add_count("--seed", "Chooses the held-out worlds, as in eval.", low=0, high=2**32 - 1, default=0)
    parser.add_count("--episode", "Which of that seed's episodes to play.", low=0, high=999_999, default=0)
    options, config = parse_with_config(parser, argv, stored=_trained_settings)

    from tribes_jax.jobs.replay import replay

    replay(
        config,
        options.seats or options.run,
        Path(options.out.strip()).expanduser(),
        seed=options.seed,
        episode=options.episode,
        devices=options.devices,
        overrides=options.overrides,
    )


def _trained_settings(options: argparse.Namespace) -> Config | None:
    """The world is by default the one that RUN, or else the first trained seat, learned in."""
    if not (options.run or options.seats):
        raise InputError("Say who plays: a RUN, a scripted player's name, or --seats A B C D.")
    if options.run and options.run.lower().endswith(".json") and not Path(options.run).expanduser().is_dir():
        raise InputError(f"{options.run} cannot play. Give the run or player, with --seed and --episode.")
    from tribes_jax.jobs.seats import first_trained_config

    if options.seats:
        return first_trained_config(options.run, options.seats)
    return first_trained_config(None, [options.run])
