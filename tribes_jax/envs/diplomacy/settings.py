"""The `env` section for Diplomacy. This module does not import JAX."""

import re
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tribes_jax.envs.settings import WorldSettings
from tribes_jax.envs.spec import EnvSpec, Score
from tribes_jax.envs.text.endpoint_settings import ENDPOINT_LIMITS, EndpointSettings, tell_once
from tribes_jax.envs.text_protocol import POLICY, TextWorld
from tribes_jax.errors import InputError
from tribes_jax.settings import setting

POWER_NAMES = ("austria", "england", "france", "germany", "italy", "russia", "turkey")
START_CENTERS = (3, 3, 3, 3, 3, 4, 3)
# Of one unit: a fleet could convoy 33 armies to 41 coasts, and support 34 units in each of 11 neighbours.
MOST_LEGAL_ORDERS = 2048
BOTS = ("hold", "random", "greedy", "dumbbot")
MODELS = ("base", "adapter", "endpoint")
SCRIPTED_TEXT_PLAYERS = ("full", "terse")
DEFAULT_OPPONENT = "dumbbot"
# For endpoint and adapter opponents: the setting that enables one, and the one that names its model.
_NAMED_BY = {"endpoint": "endpoint_url", "adapter": "opponent_adapter"}
_SOURCES = {"endpoint": "endpoint_model", "adapter": "opponent_adapter"}


class Opponent(NamedTuple):
    kind: str  # one of BOTS or MODELS
    source: str = ""  # an adapter's folder, or an endpoint's model


@dataclass(frozen=True)
class _GameSettings(WorldSettings):
    """A base class of its own, so that the help lists these settings before the endpoint's."""

    power: str = setting("france", "The power that is trained.", choices=POWER_NAMES)
    powers: tuple[str, ...] = setting(
        (), "Several powers that are trained at once, in place of --env.power.", choices=("all", *POWER_NAMES)
    )
    opponents: tuple[str, ...] = setting(
        (),
        "Who plays the others: hold, random, greedy, dumbbot, base, adapter[:FOLDER] or endpoint[:MODEL], "
        "for all of them, or as POWER=KIND for one. By default dumbbot, or the endpoint or adapter "
        "if one is named and has no power of its own.",
    )
    opponent_adapter: str | None = setting(None, "The run or PEFT folder that plays as `adapter`.")
    phases: int = setting(
        10, "Phases in an episode; movement, retreats and winter each count.", low=1, high=500
    )
    menu_size: int = setting(16, "Maximum entries in a unit's menu, for `choose`.", low=2, high=255)
    menu_levels: int | None = setting(
        None,
        "Levels of menus and submenus; by default enough to reach every legal order. With 1, `choose` sees "
        "only the first --env.menu-size.",
        low=1,
        high=11,
    )
    menu_hints: bool = setting(
        True, "A menu tells how far each order ends from a centre to take, and if it helps another power."
    )

    turns: int = setting(40, "Maximum replies per power and phase.", low=1, high=1000)
    messages_per_power: int = setting(
        5, "Messages that a power may send to each recipient in a phase.", low=0, high=100
    )
    must_message: bool = setting(
        True, "A power must message every living power before it can finish a movement phase."
    )
    brief: bool = setting(False, "Short prompts and tool results, for small models.")

    center_reward: float = setting(1.0, "Reward for each centre gained in a phase.", low=-100, high=100)
    lead_reward: float = setting(
        0.2, "Reward per phase for each centre above the starting count.", low=-100, high=100
    )
    message_reward: float = setting(
        0.02, "Reward for a message delivered in a movement phase.", low=-100, high=100
    )
    late_message_reward: float = setting(
        -0.05, "Reward for a message delivered in a retreat or winter phase.", low=-100, high=100
    )
    malformed_reward: float = setting(
        -0.1, "Reward for a reply that tries to call a tool and has no readable call.", low=-100, high=100
    )
    overflow_reward: float = setting(
        -0.5, "Reward for an episode that runs out of tokens.", low=-100, high=100
    )


@dataclass(frozen=True)
class DiplomacySettings(EndpointSettings, _GameSettings):
    """Diplomacy on the standard map: any set of powers is trained, and fixed opponents play the rest."""

    world_spec = EnvSpec(
        "Diplomacy",
        {"reward": Score(), "centers": Score()},
        world="tribes_jax.envs.diplomacy.choose_world:DiplomacyChoices",
        text_world="tribes_jax.envs.diplomacy.press.world:DiplomacyPress",
        engine="tribes_jax.envs.diplomacy.engine:Diplomacy",
        viewer="tribes_jax.envs.diplomacy.viewer:DiplomacyViewer",
        not_rules=ENDPOINT_LIMITS,
        added_settings={4: {"menu_levels": 1, "menu_hints": False}},
        trial={"phases": 1, "turns": 2},
        warnings=("opponent_holds",),
    )
    players = (*SCRIPTED_TEXT_PLAYERS, *BOTS)
    without_endpoint = f"--env.opponents {DEFAULT_OPPONENT}"

    name: str = setting("diplomacy", "The world.", choices=("diplomacy",))
    endpoint_may_hold: bool = setting(
        False, "If an endpoint runs out of turns with no orders, its units hold; else the episode is retried."
    )

    def __post_init__(self) -> None:
        object.__setattr__(self, "power", self.power.strip().lower())
        super().__post_init__()
        self.seating()

    @property
    def learners(self) -> tuple[int, ...]:
        """The trained powers, as indices in `POWER_NAMES`."""
        names = self.powers or (self.power,)
        return tuple(n for n, name in enumerate(POWER_NAMES) if name in names or "all" in names)

    @property
    def team_of_seat(self) -> dict[str, str]:
        names = [POWER_NAMES[power] for power in self.learners]
        return {name: name if names[1:] else POLICY for name in names}

    @property
    def levels(self) -> int:
        return self.menu_levels or next(n for n in range(1, 12) if self.menu_size**n >= MOST_LEGAL_ORDERS)

    def phase_reward(self, start: Any, before: Any, after: Any) -> dict[str, Any]:
        """The reward terms of one phase, from a power's centre counts: numbers or arrays."""
        return {
            "centers_gained": self.center_reward * (after - before),
            "centers_held": self.lead_reward * (after - start),
        }

    def seating(self) -> dict[int, Opponent]:
        """Who plays each of the other powers, by its index in `POWER_NAMES`."""
        named: dict[str, Opponent] = {}
        for entry in self.opponents:
            match = re.fullmatch(r"(?:([^=:]*)=)?([^:]*)(?::(.*))?", entry.strip(), re.DOTALL)
            assert match is not None
            power, kind = ((part or "").strip().lower() for part in match.group(1, 2))
            if power and power not in POWER_NAMES:
                raise self._bad_opponent(entry, f"the powers are {', '.join(POWER_NAMES)}")
            if power in self.team_of_seat:
                flag = self.flag("powers" if self.powers else "power")
                raise self._bad_opponent(entry, f"that is the learner; leave it out or change {flag}")
            if power in named:
                raise self._bad_opponent(entry, "give one kind for all, and POWER=KIND once for each other")
            named[power] = self._opponent(entry, kind, (match[3] or "").strip())
        return {
            i: named.get(name) or named.get("") or self._default_opponent(list(named.values()))
            for i, name in enumerate(POWER_NAMES)
            if i not in self.learners
        }

    def _default_opponent(self, seated: list[Opponent]) -> Opponent:
        """`russia=endpoint` asks for one such opponent, and must not be billed for six."""
        for kind, name in _NAMED_BY.items():
            source = getattr(self, _SOURCES[kind])
            has_power = any(who.kind == kind and (not source or who.source == source) for who in seated)
            if getattr(self, name) and not has_power:
                return self._opponent(kind, kind, "")
        return Opponent(DEFAULT_OPPONENT)

    def _warn_if_unused(self) -> None:
        """Only a warning, since `opponents` may override those of a stored run."""
        if self.powers and self.power != _GameSettings.power:
            tell_once(f"{self.flag('power')} is not used, since {self.flag('powers')} is set.")
        seated = {who.kind for who in self.seating().values()} or {"the trained powers"}
        for kind, name in _NAMED_BY.items():
            if getattr(self, name) and kind not in seated:
                tell_once(
                    f"{self.flag(name)} is not used for the opponents, who are {', '.join(sorted(seated))}. "
                    f"To use it, give {self.flag('opponents')} {kind}, or POWER={kind}."
                )

    def _opponent(self, entry: str, kind: str, source: str) -> Opponent:
        if kind not in BOTS + MODELS:
            raise self._bad_opponent(entry, f"choose from {', '.join(BOTS + MODELS)}")
        fallback = _SOURCES.get(kind)
        if fallback is None:
            if source:
                raise self._bad_opponent(entry, f"{kind} takes nothing after a colon")
            return Opponent(kind)
        source = source or getattr(self, fallback)
        if not source:
            raise self._bad_opponent(entry, f"it needs {self.flag(fallback)}")
        return Opponent(kind, source)

    def _bad_opponent(self, entry: str, cure: str) -> InputError:
        return InputError(f"{self.flag('opponents')} has {entry[:100]!r}; {cure}.")

    @property
    def outside_service(self) -> str | None:
        seated = any(opponent.kind == "endpoint" for opponent in self.seating().values())
        return self.endpoint_url if seated else None

    def check_seat_for_endpoint(self, flag: str) -> None:
        if self.outside_service and not any("endpoint" in entry.lower() for entry in self.opponents):
            raise InputError(
                f"{flag} seats the endpoint, and by default it would also play every power that is not "
                f"trained. Say who plays those, as in {self.without_endpoint}."
            )

    def offline(self) -> "DiplomacySettings":
        seating = self.seating()
        kept = [
            f"{POWER_NAMES[power]}={':'.join(filter(None, who))}"
            for power, who in seating.items()
            if who.kind != "endpoint"
        ]
        if len(kept) == len(seating):
            return self
        return replace(self, opponents=(DEFAULT_OPPONENT, *kept), endpoint_url=None)

    def world(self) -> Any:
        for opponent in self.seating().values():
            if opponent.kind not in BOTS:
                raise InputError(
                    f"The opponent {opponent.kind} is a language model, so it needs --agent.kind write. "
                    f"With choose, {self.flag('opponents')} takes {', '.join(BOTS)}."
                )
        self._warn_if_unused()
        return super().world()

    def text_world(self) -> TextWorld:
        self._warn_if_unused()
        return super().text_world()
