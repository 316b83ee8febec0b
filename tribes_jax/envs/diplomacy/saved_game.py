"""Saved games in the JSON format of the `diplomacy` package and others. This module does not import JAX."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tribes_jax.envs.diplomacy import orders, position
from tribes_jax.envs.diplomacy.board import POWERS
from tribes_jax.envs.diplomacy.state import Phase, Report, State
from tribes_jax.errors import InputError
from tribes_jax.settings_files import read_text

FORMAT_VERSION = 1
MOST_BYTES = 50_000_000
MOST_YEARS = 200
MOST_ORDERS = 500  # in a phase


class SavedPhase(NamedTuple):
    name: str  # in standard form, or "" if the record gives none
    orders: dict[int, list[str]]
    state: State | None  # as recorded, if the record has one that can be read
    press: dict[str, list[dict[str, Any]]]  # "messages", "diary" and, if any power wrote, "turns"


class SavedGame(NamedTuple):
    id: str
    start: State
    phases: list[SavedPhase]
    others: int  # further games in the file, which were not read


def phase_record(state: State, report: Report | None = None) -> dict[str, Any]:
    """A phase from the position before it and its report. The last of a game is not played, and has none."""
    return {
        "name": position.phase_name(state),
        "state": position.describe(state),
        "orders": orders.orders_by_power(state, report.orders) if report else {},
        "results": orders.results(state, report) if report else {},
        "messages": [],
        "diary": [],
    }


def game_record(phases: Iterable[Mapping[str, Any]], id: str = "") -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "id": id,
        "map": "standard",
        "rules": [],
        "phases": list(phases),
    }


def moment(year: int, phase: int) -> int:
    """A number that grows by one with every phase, empty ones included."""
    return int(year) * len(Phase) + int(phase)


def read_game(path: Path) -> SavedGame:
    """The game in a JSON file, or the first of a file that has one on each line."""
    text = read_text(path, "saved game", MOST_BYTES).strip()
    try:
        record, end = json.JSONDecoder().raw_decode(text)
        others = [line for line in text[end:].split("\n") if line.strip()]
        if not all(line.lstrip().startswith("{") for line in others):
            raise ValueError("other text follows the game")
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON ({error}). Give a saved game.") from None
    try:
        return parse_game(record)._replace(others=len(others))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def parse_game(record: Any) -> SavedGame:
    record = _fields(record)
    entries = record.get("phases")
    if not isinstance(entries, list) or not entries:
        raise InputError("This is no saved game of Diplomacy. Give one with a list of phases.")
    if isinstance(version := record.get("format_version"), int) and version > FORMAT_VERSION:
        raise InputError(
            f"Its format_version is {version}, and {FORMAT_VERSION} is read. Upgrade tribes-jax."
        )
    if not str(name := record.get("map") or "standard").strip().lower().startswith(("standard", "classic")):
        raise InputError(f"Its map is {name!r:.40}. Give a game on the standard map.")
    if len(entries) > len(Phase) * MOST_YEARS:
        raise InputError(
            f"It has {len(entries):,} phases, and the limit is {len(Phase) * MOST_YEARS:,}. Split it."
        )
    phases: list[SavedPhase] = []
    for number, entry in enumerate(entries, 1):
        try:
            phases.append(_phase(entry, first=number == 1))
        except InputError as error:
            raise InputError(f"In phase {number}: {error}") from None
    _check_sequence([phase.name for phase in phases if phase.name])
    assert phases[0].state is not None
    return SavedGame(str(record.get("id") or ""), phases[0].state, phases, 0)


def _fields(value: Any) -> dict[str, Any]:
    return {key.strip().lower(): item for key, item in value.items()} if isinstance(value, dict) else {}


def _phase(entry: Any, first: bool) -> SavedPhase:
    if not isinstance(entry, dict):
        raise InputError("It is not an object. Give one with a name, a state and orders.")
    entry = _fields(entry)
    described = _fields(entry.get("state"))
    name = str(entry.get("name") or described.get("name") or "").strip().upper()
    if first or name not in ("", position.COMPLETED):
        position.parse_phase(name)
    if first and "units" not in described:
        raise InputError("Its state has no units. The first phase needs the position to start from.")
    state = None
    if first or described.get("units"):
        try:
            state = position.from_description("W1901A" if name == position.COMPLETED else name, described)
        except InputError:
            if first:  # later positions are used only for comparison
                raise
    given: dict[int, list[str]] = {}
    for power, text in position.listed_by_power(entry.get("orders"), "orders"):
        if not isinstance(text, str):
            raise InputError(f'An order of {POWERS[power]} is not text. Write it like "A PAR - BUR".')
        given.setdefault(power, []).append(text)
    if (count := sum(map(len, given.values()))) > MOST_ORDERS:
        raise InputError(f"It has {count:,} orders, and the limit is {MOST_ORDERS}. Give one for each unit.")
    press = {
        "messages": _notes(entry.get("messages"), "messages", ("sender", "recipient", "message")),
        "diary": _notes(entry.get("diary"), "diary", ("power", "message")),
    }
    if entry.get("turns"):
        press["turns"] = _notes(entry["turns"], "turns", ("power", "read", "wrote"))
    return SavedPhase(name, given, state, press)


def _notes(notes: Any, key: str, fields: tuple[str, ...]) -> list[dict[str, Any]]:
    """Some programs keep them in an object, by the time of sending."""
    notes = list(notes.values()) if isinstance(notes, dict) else notes or []
    if not isinstance(notes, list) or not all(isinstance(note, dict) for note in notes):
        raise InputError(f"Its {key} cannot be read. Give a list of objects with {', '.join(fields)}.")
    return [
        {field: str(note.get(field) or "") for field in fields}
        | {key: note[key] for key in ("phase", "time_sent") if isinstance(note.get(key), int | float | str)}
        for note in map(_fields, notes)
    ]


def _check_sequence(names: list[str]) -> None:
    if position.COMPLETED in names[:-1]:
        raise InputError(f"It goes on after {position.COMPLETED}. Remove the later phases.")
    moments = [moment(*position.parse_phase(name)) for name in names if name != position.COMPLETED]
    for number in range(1, len(moments)):
        if moments[number] <= moments[number - 1]:
            raise InputError(f"{names[number]} follows {names[number - 1]}. List each phase once, in order.")
    if moments[-1] - moments[0] > len(Phase) * MOST_YEARS:
        raise InputError(f"It spans more than {MOST_YEARS} years. Check the names of its phases.")
