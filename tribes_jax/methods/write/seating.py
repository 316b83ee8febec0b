"""Who writes for each speaker: in training, from the `teams` settings, and in evaluations."""

import copy
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tribes_jax.config.schema import Config
from tribes_jax.envs.text.endpoint import Endpoint
from tribes_jax.envs.text.endpoint_settings import EndpointSettings, tell_once
from tribes_jax.envs.text_protocol import PLAIN_NAME, POLICY, Lineup, Player, TextWorld
from tribes_jax.errors import InputError, nearest
from tribes_jax.methods.seats import evaluation_opponent
from tribes_jax.runs.folder import on_disk

BASE, ENDPOINT, TRAIN = "base", "endpoint", "train"
_FLAG = "--teams.seats"


class Match(NamedTuple):
    """One lineup of an evaluation."""

    lineup: Lineup
    scored: tuple[int, ...]  # the speakers whose scores count


def seated(config: Config, world: TextWorld | None = None) -> TextWorld:
    """The world with its lineup in training. No adapter is read, and no endpoint is called for it."""
    world = world or config.env.text_world()
    given: dict[str, str] = {}
    for entry in config.teams.seats:
        seat, player = re.fullmatch(r"(?:([^=:]*)=)?(.*)", entry, re.DOTALL).groups("")  # type: ignore[union-attr]
        seat = seat.lower().replace("-", "_")
        if seat and seat not in world.speakers:
            raise InputError(
                f"{_FLAG} names the seat {seat[:100]!r}. The nearest is {nearest(seat, world.speakers)}; all "
                f"are: {', '.join(world.speakers)}."
            )
        if seat in given:
            raise InputError(f"{_FLAG} fills {seat or 'the rest'} twice. Give each seat one player.")
        given[seat] = player
    texts = {seat: given.get(seat, given.get("", TRAIN)) for seat in world.speakers}
    trained = [seat for seat, text in texts.items() if text.lower() == TRAIN]
    own_teams = world.speakers[1:] and not config.teams.shared
    lineup = tuple(
        Player("team", team=seat if own_teams else POLICY)
        if seat in trained
        else _listed(config, world, text)
        for seat, text in texts.items()
    )
    if not any(player.learns for player in lineup):
        raise InputError(f"{_FLAG} trains no seat. Give one as {world.speakers[0]}={TRAIN}.")
    if lineup != world.lineup:
        world = copy.copy(world)  # it may be cached, and shared with another config
        world.lineup = lineup
    return world


def _listed(config: Config, world: TextWorld, text: str) -> Player:
    kind, _, name = text.partition(":")
    if kind.lower() != "team":
        return read_player(config, world, text, _FLAG, others=(TRAIN, "team:NAME"))
    if not re.fullmatch(PLAIN_NAME, name.lower()):
        raise InputError(f"{_FLAG} has {text[:100]!r}. A team's name is a letter, then a-z, 0-9 and _.")
    return Player("team", team=name.lower())


def read_player(config: Config, world: TextWorld, text: str, flag: str, others: Sequence[str] = ()) -> Player:
    """A player that is not trained. The word `adapter:` is optional before a path."""
    kind, colon, source = text.partition(":")
    if (name := text.strip().lower()) in world.players:
        return Player("script", name)
    if name == BASE:
        return Player(BASE)
    if kind.strip().lower() == ENDPOINT:
        if not isinstance(config.env, EndpointSettings):
            raise InputError(f"{world.name} takes no endpoint. That needs several `teams`, set on its class.")
        config.env.check_seat_for_endpoint(flag)
        if not (model := source or config.env.endpoint_model):
            raise InputError(f"{flag} has {text[:100]!r}, which needs --env.endpoint-model.")
        return Player(ENDPOINT, model)
    if kind.lower() == "adapter" and colon and source:
        return Player("adapter", source)
    # A stored config must open where the folders that it names are missing.
    if not ("/" in text if flag == _FLAG else on_disk(text)):
        known = [*others, *world.players, BASE]
        raise InputError(
            f"{text[:100]!r} is neither a run, an export nor a scripted player. The nearest player is "
            f"{nearest(name, known)}; all are: {', '.join(known)}."
            + f" {flag} also takes adapter:FOLDER and endpoint[:MODEL]."
            * bool(world.speakers[1:])
        )
    return Player("adapter", text)


def opponent_of(config: Config, world: TextWorld) -> Player | None:
    """The player among whom each trained seat is scored alone, if it takes any seat."""
    name = evaluation_opponent(config, world, [*world.players, BASE][0])
    if name is None or not (config.eval.opponent or len(world.team_of_seat) > 1):
        return None
    return read_player(config, world, name, "--eval.opponent", others=["self"])


def in_trained_seats(world: TextWorld, player: Player) -> Lineup:
    return tuple(player if seat.learns else seat for seat in world.lineup)


def held_out_matches(config: Config, world: TextWorld, player: Player | None = None) -> list[Match]:
    """`player`, or else each team, in the trained seats: all together, or each alone among the opponent.

    The default opponent replaces only the other trained seats.
    """
    own = [n for n, seat in enumerate(world.lineup) if seat.learns]
    lineup = in_trained_seats(world, player) if player else world.lineup
    if (opponent := opponent_of(config, world)) is None:
        return [Match(lineup, tuple(own))]
    rest = [opponent if n in own or config.eval.opponent else seat for n, seat in enumerate(lineup)]
    return [Match((*rest[:n], lineup[n], *rest[n + 1 :]), (n,)) for n in own]


def connect(config: Config, world: TextWorld, lineups: Sequence[Lineup]) -> None:
    """Give the world an endpoint if a lineup has one, with a trial call for each of its models."""
    models = dict.fromkeys(own.source for lineup in lineups for own in lineup if own.kind == ENDPOINT)
    if not models:
        if config.env.outside_service and not world.endpoint:
            tell_once(f"--env.endpoint-url is not used. To use it, give {_FLAG} SEAT={ENDPOINT}.")
        return
    assert isinstance(config.env, EndpointSettings)
    world.endpoint = world.endpoint or Endpoint(config.env)
    (episode,) = world.start([world.training_task(0, 0)])
    messages = [*world.shared_prefix, *(own for turn in episode.requests[:1] for own in turn.messages)]
    for model in models:
        world.endpoint.trial({"model": model, "messages": [message._asdict() for message in messages]})


def calls_endpoint(config: Config) -> bool:
    return config.env.offline() != config.env or offline_seats(config) != config


def offline_seats(config: Config) -> Config:
    """With the base in each seat that `teams.seats` or `eval.opponent` gives to an endpoint."""

    def offline(text: str) -> str:
        return re.sub(rf"(?is)\A([^=:]*=)?{ENDPOINT}(:.*)?\Z", rf"\1{BASE}", text)

    teams = replace(config.teams, seats=tuple(map(offline, config.teams.seats)))
    opponent = config.eval.opponent and offline(config.eval.opponent)
    return replace(config, teams=teams, eval=replace(config.eval, opponent=opponent))


def most_trajectories(config: Config, world: TextWorld) -> int:
    """That one team learns from in an update."""
    return config.rollout.worlds * max(Counter(world.team_of_seat.values()).values())
