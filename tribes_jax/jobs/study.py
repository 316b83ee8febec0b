"""What all studies share: their folder, and how they print and write their tables."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tribes_jax import outputs
from tribes_jax.analysis.study_plots import Draw, render
from tribes_jax.errors import InputError
from tribes_jax.methods.interface import EvalRequest
from tribes_jax.runs.tables import csv_file
from tribes_jax.terminal import aligned, random_mark

STUDY_VERSION = 1
Rows = list[dict[str, Any]]


class StudyOutput:
    """The constructor checks the players' names and the folder. Set `records` once they are loaded."""

    def __init__(
        self, kind: str, tables: Sequence[str], request: EvalRequest, out: Path | None, names: Sequence[str]
    ) -> None:
        assert request.episodes
        self.kind, self.tables, self.request, self.out = kind, tables, request, out
        self.names, self.episodes = list(names), request.episodes
        self.records: dict[str, dict[str, Any]] = {}
        for name in names:
            if names.count(name) > 1:
                raise InputError(f"{name} is named twice. Name each player once.")
        if out is not None:
            self._check_folder(out)

    @property
    def random_weights(self) -> bool:
        return any(record.get("random_weights") for record in self.records.values())

    def title(self, text: str) -> str:
        return text + random_mark(self.random_weights)

    def show(self, title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        print("", self.title(title), *aligned([header, *rows], "  "), sep="\n")

    def finish(self, found: Mapping[str, Any], draw: Draw) -> dict[str, Any]:
        """Write the files. `found` has the rows of each table, and anything more for the JSON."""
        request, out = self.request, self.out
        result = {
            "format_version": STUDY_VERSION,
            "study": self.kind,
            "players": self.records,
            "episodes": request.episodes,
            "seed": request.seed,
            "env": request.config.stored_env(),
            "random_weights": self.random_weights,
            **found,
        }
        print(f"\nEach figure is over {self.episodes} held-out episodes, with its 95% interval in brackets.")
        if out is not None:
            report, picture, *sheets = self._files(out)
            outputs.write_json_output(report, result)  # first, since it marks the others as this study's
            for name, path in zip(self.tables, sheets, strict=True):
                rows = [row | {"random_weights": self.random_weights} for row in found[name]]
                outputs.write_output(path, to_csv(rows))
            subject = f" of {self.names[0]}" if len(self.names) == 1 else ""
            title = self.title(f"{self.kind}{subject}, {self.episodes} episodes")
            outputs.write_output(picture, render(draw, result, title))
            print(f"Written to {out}: {', '.join(path.name for path in (report, picture, *sheets))}")
        return result

    def _files(self, out: Path) -> list[Path]:
        endings = (".json", ".png", *(f"-{name}.csv" for name in self.tables))
        return [out / f"{self.kind}{ending}" for ending in endings]

    def _check_folder(self, out: Path) -> None:
        """A study replaces its own earlier files, and no others."""
        outputs.check_not_a_file(out)
        report, *others = self._files(out)
        outputs.check_report_path(report, "--out", "study")
        for path in others:
            outputs.check_writable(path, "--out")
            if outputs.holds_data(path) and not outputs.holds_data(report):
                raise InputError(
                    f"--out has {path.name} and no {report.name} beside it. Give another folder."
                )


def to_csv(rows: Rows) -> bytes:
    """An interval takes three columns: NAME, NAME_low and NAME_high."""

    def columns(name: str, value: Any) -> dict[str, Any]:
        if isinstance(value, Mapping):
            return {name: value["mean"], f"{name}_low": value["low"], f"{name}_high": value["high"]}
        return {name: value}

    flat = [dict(pair for item in row.items() for pair in columns(*item).items()) for row in rows]
    return csv_file(list(flat[0]), flat)
