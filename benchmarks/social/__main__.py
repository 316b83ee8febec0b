"""Experiments with the learner of `tribes-tiny-social`, each as a table with 95% intervals over seeds.

python -m benchmarks.social EXPERIMENT [--seeds N ...] [--only VARIANT ...] [--json FILE]
python -m benchmarks.social --runs RUN [RUN ...] [--worlds-seed N] [--json FILE]

An experiment trains a small network in place of the language model. `--runs` measures stored runs, or
scripted players, in the same way.
"""

import argparse
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.social.experiments import EXPERIMENTS, PRESET
from benchmarks.social.measures import Measurer
from benchmarks.social.network import SETTINGS, NetworkAgent
from tribes_jax.analysis.evaluate import ModelPlayer
from tribes_jax.analysis.statistics import mean_interval
from tribes_jax.config.presets import load_config
from tribes_jax.errors import InputError
from tribes_jax.jobs.devices import start_devices
from tribes_jax.methods.choose import build
from tribes_jax.methods.choose.seats import PlayerLoader
from tribes_jax.methods.seats import first_trained_config
from tribes_jax.rl.mesh import make_mesh
from tribes_jax.terminal import aligned
from tribes_models.progress import track

UPDATES = 160  # of the network, which needs fewer than the language model
TUNING_WORLDS = 1  # the seed of the held-out worlds that the preset was tuned on, besides a run's own 0
Row = dict[str, Any]  # the variant, the seed, the factions' weights, and each measure by faction


def train_networks(
    variants: Mapping[str, Mapping[str, Any]], seeds: Sequence[int], episodes: int, worlds_seed: int
) -> Iterator[Row]:
    config, base = build.resolve_base(load_config(PRESET, SETTINGS))
    mesh, measure = make_mesh(config.mesh, jax.devices()[:1]), None
    agent, model = NetworkAgent(**vars(build.build_agent(config, base))), build.load_model(config, base, mesh)
    for name, overrides in variants.items():
        config = build.checked_loss(load_config(PRESET, {**SETTINGS, "updates": UPDATES, **overrides}))
        trainer = build.trainer_on(config, agent, model, mesh)
        for seed in track(seeds, name, "seeds"):
            state = trainer.init(seed)
            for _ in range(config.updates):
                state, _ = trainer.update(state)
            player = ModelPlayer(agent, model, state.banks, config.rollout.max_in_flight)
            measure = measure or Measurer(trainer.world, player, mesh, episodes)
            found = measure(player, worlds_seed)
            yield {"variant": name, "seed": seed, "w": config.env.individual_weights, "measures": found}


def measure_runs(names: Sequence[str], episodes: int, worlds_seed: int) -> Iterator[Row]:
    config = first_trained_config(None, names) or load_config(PRESET)
    world, mesh = config.env.world(), make_mesh(config.mesh)
    loader = PlayerLoader(config, {}, world, mesh)
    for name, player in loader.enter(names)[0].items():
        weights = loader.trained_in.get(name, config.env).individual_weights
        found = Measurer(world, player, mesh, episodes)(player, worlds_seed)
        yield {"variant": name, "trained": not isinstance(player, str), "w": weights, "measures": found}


def mean_of_runs(rows: Sequence[Row]) -> list[Row]:
    """The stored runs once more under one label, which gives them an interval. Scripts are left out."""
    runs = [row for row in rows if row.get("trained")]
    return [row | {"variant": f"mean of {len(runs)} runs"} for row in runs] if runs[1:] else []


def table(rows: Sequence[Row]) -> list[str]:
    """A line for each variant, and within it for each weight. A seed's factions are averaged first."""
    samples: dict[str, list[dict[str, float]]] = {}
    for row in rows:
        weights = np.array(row["w"])
        parts = {row["variant"]: np.full(len(weights), True)}
        if np.ptp(weights):
            parts |= {f"{row['variant']}, w = {w:g}": weights == w for w in weights}
        for label, own in parts.items():
            values = {name: np.array(found, float)[own] for name, found in row["measures"].items()}
            known = {name: found[~np.isnan(found)] for name, found in values.items()}
            samples.setdefault(label, []).append({name: x.mean() for name, x in known.items() if x.size})

    def cell(values: list[float]) -> str:
        mean, low, _ = mean_interval(np.array(values)).values()
        return "" if mean is None else f"{mean:z.3f}" + ("" if low is None else f" ±{mean - low:.3f}")

    names = list(rows[0]["measures"])
    lines = (
        [label, *(cell([seed[name] for seed in seeds if name in seed]) for name in names)]
        for label, seeds in samples.items()
    )
    return aligned([["", *names], *lines])


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("experiment", nargs="?", choices=EXPERIMENTS)
    source.add_argument("--runs", nargs="+")
    parser.add_argument("--seeds", nargs="+", type=int, default=range(5))
    parser.add_argument("--only", nargs="+", default=[], metavar="VARIANT")
    parser.add_argument("--episodes", type=int, default=128)
    parser.add_argument("--worlds-seed", type=int, default=TUNING_WORLDS, help="picks the held-out worlds")
    parser.add_argument("--json", type=Path, help="a line is added for each trained population")
    args = parser.parse_args(arguments)
    variants = EXPERIMENTS.get(args.experiment, {})
    if unknown := [name for name in args.only if name not in variants]:
        parser.error(f"{unknown[0]!r} is not one of the variants: {', '.join(variants)}")
    if args.json and not args.json.parent.is_dir():
        parser.error(f"--json: there is no folder {args.json.parent}")
    print(start_devices())
    chosen, rows = {name: variants[name] for name in args.only or variants}, []
    found = (
        measure_runs(args.runs, args.episodes, args.worlds_seed)
        if args.runs
        else train_networks(chosen, args.seeds, args.episodes, args.worlds_seed)
    )
    for row in found:
        rows.append(row)
        if args.json:
            with args.json.open("a", encoding="utf-8") as file:
                print(json.dumps(row), file=file)
    print(*table([*rows, *mean_of_runs(rows)]), sep="\n")


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        raise SystemExit(f"Error: {error}") from None
