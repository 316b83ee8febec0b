"""The `teams` and `league` sections."""

from dataclasses import dataclass

from tribes_jax.settings import MAX_UPDATES, Settings, setting


@dataclass(frozen=True)
class TeamSettings(Settings):
    """`write`: who plays each seat of a world with several."""

    section = "teams"
    seats: tuple[str, ...] = setting(
        (),
        "SEAT=PLAYER for a seat, or PLAYER for all the rest: train, team:NAME (seats with one NAME share an "
        "adapter), a scripted player, base, adapter:FOLDER or endpoint[:MODEL]. By default train.",
    )
    shared: bool = setting(False, "Self-play: all `train` seats share one adapter, in place of one each.")


@dataclass(frozen=True)
class LeagueSettings(Settings):
    """A pool of the run's earlier weights, from which opponents are drawn. Checkpoints include it."""

    section = "league"
    size: int = setting(
        0, "How many of the newest snapshots the pool holds; 0 is no league.", low=0, high=256
    )
    every: int = setting(10, "Updates between snapshots.", low=1, high=MAX_UPDATES)
    share: float = setting(
        0.5,
        "One seat in each group always learns. This is the chance that each other goes to a snapshot.",
        low=0,
        high=1,
    )
