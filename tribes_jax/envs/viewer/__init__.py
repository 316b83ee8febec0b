"""Replays of any world: what each player read and did, below the world's drawing if it has one."""

import base64
import io
import textwrap
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from tribes_jax.errors import InputError
from tribes_jax.terminal import one_line, visible

MOST_DECISIONS, MOST_PIXELS = 100_000, 2048 * 2048
_GIF_COLUMNS, _GIF_LINES, _GIF_CARDS = 48, 40, 8  # limits for a GIF's frame; the page has none
_LINE, _MARGIN, _ACROSS, _DRAWING_SIDE = 18, 12, 4, 320


class Card(NamedTuple):
    who: str
    read: str
    did: str
    team: int


class Viewer:
    """A world with pages of its own overrides this. The record is described in docs/replay.md."""

    frame_ms = 700  # how long a GIF shows each frame
    suffixes: tuple[str, ...] = (".html", ".gif", ".json")

    def __init__(self, draw: Callable[[Any], Any] = lambda state: None) -> None:
        self.draw = draw

    def check_size(self, world: Any) -> None:
        if (decisions := world.ticks * len(world.teams) * world.team_size) > MOST_DECISIONS:
            raise InputError(
                f"An episode may hold {decisions:,} decisions, and a replay takes {MOST_DECISIONS:,}. "
                "Replay a smaller world."
            )

    def snapshot(self, state: Any, obs: Any) -> Any:
        """What a frame holds of the world, in plain JSON types."""
        drawing = self.draw(state)
        if drawing is None or isinstance(drawing, str):
            return {"text": drawing} if drawing else {}
        file = io.BytesIO()
        _image(drawing).save(file, "PNG")
        return {"png": base64.b64encode(file.getvalue()).decode()}

    def complete(self, record: dict[str, Any], world: Any, episode: Any) -> dict[str, Any]:
        """The record as it is stored. `episode` is the finished one of a `TextWorld`, or else None."""
        return record

    def page(self, record: dict[str, Any]) -> str:
        """Self-contained HTML, which names `record["generator"]` as its generator near its start."""
        frames = zip((frame["world"] for frame in record["frames"]), cards(record), strict=True)
        return render(Path(__file__).parent, record=record, ticks=list(filter(any, frames)))

    def pictures(self, record: dict[str, Any]) -> Iterator[Image.Image]:
        """An image for each frame, all of one size. The frame after the last decision holds the scores."""
        ticks = [[_lines(card) for card in own[:_GIF_CARDS]] for own in cards(record)]
        ticks[-1] = ticks[-1] or [_scores(record, team) for team in range(len(record["teams"]))][:_GIF_CARDS]
        font, texts = load_font("DejaVuSansMono", 14), [text for tick in ticks for text in tick]
        width = int(font.getlength("m") * (3 + max(len(line) for text in texts for line in text)))
        height, most = _LINE * (1 + max(map(len, texts))), max(map(len, ticks))
        drawings = [frame["world"] for frame in record["frames"]]
        across, down = np.max([_drawn(drawing, font).size for drawing in drawings], axis=0).tolist()
        across, below = max(across, width * min(most, _ACROSS)), 2 * _MARGIN + down
        size = (2 * _MARGIN + across, below + _MARGIN + _LINE + height * -(-most // _ACROSS))
        for number, (tick, drawing) in enumerate(zip(ticks, drawings, strict=True)):
            picture = Image.new("RGB" if down else "L", size, "white")
            picture.paste(_drawn(drawing, font), (_MARGIN, 2 * _MARGIN + _LINE))
            draw = ImageDraw.Draw(picture)
            draw.text((_MARGIN, _MARGIN), f"Tick {number}", "black", font)
            for place, text in enumerate(tick):
                left, top = _MARGIN + width * (place % _ACROSS), below + height * (place // _ACROSS)
                for row, line in enumerate(text, start=1):
                    draw.text((left, top + _LINE * row), one_line(line), "black", font)
            yield picture


def render(folder: Path, **values: Any) -> str:
    """The page.html of `folder`, with all text escaped. It inlines a file beside it by `source(name)`."""
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(folder), autoescape=True, undefined=jinja2.StrictUndefined
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return templates.get_template("page.html").render(
        source=lambda name: (folder / name).read_text(encoding="utf-8"), **values
    )


@cache
def load_font(name: str, size: int) -> ImageFont.FreeTypeFont:
    """One of Matplotlib's fonts, which are the same on every machine."""
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", f"{name}.ttf"), size)


def _image(drawing: Any) -> Image.Image:
    """A small one is enlarged, so that a grid can be drawn with one pixel for each cell."""
    pixels = np.asarray(drawing.convert("RGB") if isinstance(drawing, Image.Image) else drawing)
    if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,) or not 0 < pixels.size <= 3 * MOST_PIXELS:
        raise InputError(
            f"render() gave {pixels.dtype} of shape {pixels.shape}. Return text, a Pillow image or uint8 "
            f"[height, width, 3], of at most {MOST_PIXELS:,} pixels."
        )
    scale = max(1, _DRAWING_SIDE // max(pixels.shape[:2]))
    return Image.fromarray(pixels.repeat(scale, axis=0).repeat(scale, axis=1))


def _drawn(drawing: dict[str, str], font: ImageFont.FreeTypeFont) -> Image.Image:
    if "png" in drawing:
        return Image.open(io.BytesIO(base64.b64decode(drawing["png"])))
    lines = [one_line(line)[: _GIF_COLUMNS * _ACROSS] for line in drawing.get("text", "").splitlines()]
    lines = lines[:_GIF_LINES]
    picture = Image.new("L", (int(max(map(font.getlength, lines), default=0)), _LINE * len(lines)), "white")
    for row, line in enumerate(lines):
        ImageDraw.Draw(picture).text((0, _LINE * row), line, "black", font)
    return picture


def cards(record: dict[str, Any]) -> list[list[Card]]:
    """For each frame, a card for each unit that acted."""
    teams, found = record["teams"], []
    for frame in record["frames"]:
        size = len(frame["decisions"]) // len(teams)
        found.append([
            Card(teams[team]["name"] + f" {unit % size}" * (size > 1), *_words(record, decision), team)
            for unit, decision in enumerate(frame["decisions"])
            for team in [unit // size]
            if decision
        ])  # fmt: skip
    return found


def _words(record: dict[str, Any], decision: dict[str, Any]) -> tuple[str, str]:
    reward = f"\nreward {decision['reward']:g}" if decision.get("reward") else ""
    if "facts" not in decision:
        return decision["prompt"], decision["reply"] + reward
    said = [phrases[value] for phrases, value in zip(record["phrases"], decision["facts"], strict=True)]
    answers = []
    for number, (question, answer) in enumerate(zip(record["questions"], decision["answers"], strict=True)):
        menu = question["menu"]
        option = "".join(said[menu[answer] - menu[1] + menu[0] + 1 : menu[answer] + 1]) if menu else ""
        chance = f" ({decision['probabilities'][number][answer]:.0%})" if "probabilities" in decision else ""
        chosen = option.strip() if menu else question["options"][answer]
        answers.append(f"{question['name']}: {chosen}{chance}")
    return "".join(said), "\n".join(answers) + reward


def _lines(card: Card) -> list[str]:
    read, did = (
        [part for line in visible(text).splitlines() for part in textwrap.wrap(line, _GIF_COLUMNS) or [""]]
        for text in (card.read, card.did)
    )
    return [card.who[:_GIF_COLUMNS], *read[-_GIF_LINES:], *(f"> {line}" for line in did[:_GIF_LINES])]


def _scores(record: dict[str, Any], team: int) -> list[str]:
    seat = record["teams"][team]
    lines = [seat["name"][:_GIF_COLUMNS], (seat.get("player") or seat["source"])[-_GIF_COLUMNS:]]
    return lines + [f"{name[:_GIF_COLUMNS]}: {own[team]:.3f}" for name, own in record["scores"].items()]
