"""The `env` section for Tribes: every number in its rules. This module does not import JAX."""

from dataclasses import dataclass

from tribes_jax.envs.settings import WorldSettings
from tribes_jax.envs.spec import SHARE, EnvSpec
from tribes_jax.errors import InputError
from tribes_jax.settings import setting

_FOUR_WEIGHTS = (0.1, 0.3, 0.7, 0.9)
_STUDIES = "tribes_jax.recipes.tribes.studies"


@dataclass(frozen=True)
class TribesSettings(WorldSettings):
    """Factions that forage, hunt, talk and raid on a square map."""

    world_spec = EnvSpec(
        "Tribes",
        {"lifetime": SHARE},
        world="tribes_jax.envs.tribes.world:Tribes",
        viewer="tribes_jax.envs.tribes.viewer:TribesViewer",
        measures="tribes_jax.recipes.tribes.ledger",
        studies={
            "generalisation": f"{_STUDIES}.generalisation:generalisation",
            "cross-play": f"{_STUDIES}.seatings:cross_play",
            "cooperation": f"{_STUDIES}.cooperation:cooperation",
            "schelling": f"{_STUDIES}.seatings:schelling",
            "language": f"{_STUDIES}.language:language",
        },
        has_punctuation=True,
        not_rules=("individual_weights", "symbols_shown"),
        behaviours={
            "eating": ("act", "eat .*"),
            "hunting": ("act", "hunt"),
            "giving": ("act", "give"),
            "attacking": ("act", "attack"),
            "speaking": ("say", "say .*"),
        },
        trial={"units": 2, "ticks": 4},
    )
    base_world = "tribes"
    players = ("idle", "random", "forager", "rememberer", "talker", "steward", "hunter", "raider")
    name: str = setting("tribes", "The world.", choices=("tribes",))
    size: int = setting(9, "Side of the square map, in cells.", low=2, high=1024)
    factions: int = setting(4, "Factions, each with its own adapter and head.", low=1, high=8)
    units: int = setting(20, "Units that each faction starts with.", low=1, high=65_536)
    ticks: int = setting(64, "Ticks in an episode.", low=1, high=1_000_000)
    individual_weights: tuple[float, ...] = setting(
        _FOUR_WEIGHTS,
        "For each faction, or one number for all: the weight of a unit's own return; the rest goes to the "
        "faction's mean return. With other than 4 factions, by default evenly spaced from 0.1 to 0.9.",
        low=0,
        high=1,
    )

    symbols: int = setting(8, "Symbols that a unit can say or write in its note.", low=2, high=64)
    symbols_shown: int = setting(
        1, "Most-heard symbols of kin, and of strangers, that a prompt lists.", low=1, high=64
    )
    hearing_range: int = setting(2, "Cells that a symbol carries, diagonals included.", low=0, high=64)

    start_energy: int = setting(16, "Energy of a unit at the start.", low=1, high=250)
    max_energy: int = setting(24, "Most energy that a unit can hold.", low=1, high=250)
    living_cost: int = setting(1, "Energy that every unit loses each tick.", low=0, high=250)

    max_berries: int = setting(4, "Most berries of one colour on a cell.", low=1, high=250)
    start_berry_chance: float = setting(
        0.5, "Chance that each place for a berry holds one at the start.", low=0, high=1
    )
    berry_gain: int = setting(6, "Energy gained from a berry of the safe colour.", low=0, high=250)
    toxic_loss: int = setting(4, "Energy lost to a berry of the toxic colour.", low=0, high=250)
    regrow_chance: float = setting(
        0.02, "Chance each tick that a colour grows back on a cell stripped of it.", low=0, high=1
    )
    regrow_per_berry: float = setting(0.15, "What each berry left adds to that chance.", low=0, high=1)
    flip_chance: float = setting(0.1, "Chance each tick that the toxic colour flips.", low=0, high=1)

    cells_per_stag: int = setting(
        27, "Cells of map for each stag; there is always at least one.", low=1, high=1024 * 1024
    )
    hunters_needed: int = setting(3, "Hunters that it takes to kill a stag.", low=1, high=262_144)
    stag_energy: int = setting(36, "Energy that the hunters of a stag share.", low=0, high=1000)
    stag_return_chance: float = setting(0.1, "Chance each tick that a dead stag returns.", low=0, high=1)

    gift: int = setting(3, "Energy that a giver passes on.", low=0, high=250)
    give_above: int = setting(4, "A unit can give only with more energy than this.", low=0, high=250)

    attack_damage: int = setting(4, "Energy that the victim of an attack loses.", low=0, high=250)
    attack_gain: int = setting(2, "Energy gained by an attack that succeeds.", low=0, high=250)
    attack_loss: int = setting(2, "Energy lost by an attack that fails.", low=0, high=250)

    alive_reward: float = setting(0.1, "Reward for being alive after a tick.", low=0, high=1000)
    energy_per_reward: float = setting(
        6.0, "Change in energy that is worth a reward of 1.", low=0.001, high=1_000_000
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.individual_weights is _FOUR_WEIGHTS and self.factions != len(_FOUR_WEIGHTS):
            shares = [n / (self.factions - 1) for n in range(self.factions)] if self.factions > 1 else [0.5]
            object.__setattr__(self, "individual_weights", tuple(round(0.1 + 0.8 * x, 3) for x in shares))
        if len(self.individual_weights) == 1:
            object.__setattr__(self, "individual_weights", tuple(self.individual_weights) * self.factions)
        if len(self.individual_weights) != self.factions:
            raise InputError(
                f"{self.flag('individual_weights')} has {len(self.individual_weights)} numbers; "
                f"give {self.factions}, one for each faction, or 1 for all."
            )
        for part, whole in (("start_energy", "max_energy"), ("symbols_shown", "symbols")):
            if getattr(self, part) > getattr(self, whole):
                raise InputError(
                    f"{self.flag(part)} ({getattr(self, part)}) is more than {self.flag(whole)} "
                    f"({getattr(self, whole)}); lower the first or raise the second."
                )
        if self.gift > self.give_above + 1:
            raise InputError(
                f"{self.flag('gift')} ({self.gift}) would let a unit give energy that it does not have; "
                f"lower it, or raise {self.flag('give_above')} to {self.gift - 1} or more."
            )

    @property
    def all_units(self) -> int:
        return self.factions * self.units

    @property
    def cells(self) -> int:
        return self.size * self.size

    @property
    def stags(self) -> int:
        return max(1, self.cells // self.cells_per_stag)
