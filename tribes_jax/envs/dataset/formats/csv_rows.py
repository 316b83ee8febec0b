"""CSV and TSV, read twice: first for the columns' types, then for the rows."""

import csv
import itertools
import json
import re
from collections.abc import Callable, Generator, Iterator
from typing import Any

from tribes_jax.envs.dataset.formats.csv_types import ColumnType, depends_on_locale, is_value_but_no_number
from tribes_jax.envs.dataset.formats.source import BadRow, Row, Source, check_distinct, listed

_SEPARATORS = ",\t;|"
_LONGEST_CELL = 1 << 26  # characters
_BATCH = 256  # rows
_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](?:role|content)["']\s*:""")


def read_csv(source: Source) -> Iterator[tuple[int, Row]]:
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))  # the module has no limit by reader
    dialect = _dialect(source)
    records = _records(source, dialect)
    header_line, header = next(records, (0, []))
    names = [cell.strip() or f"Unnamed: {place}" for place, cell in enumerate(header)]  # as in `datasets`
    try:
        check_distinct(names)
    except BadRow as error:
        raise source.error(header_line, error) from None
    if header and not any(map(source.is_text_column, names)):
        cause = f"there is no {source.text_columns[0]!r} column. The columns are {listed(names)}."
        raise source.error(header_line, f"{cause} The first line must name them.")

    types = {place: ColumnType() for place, name in enumerate(names) if not source.is_text_column(name)}
    while types and (batch := [cells for _, cells in itertools.islice(records, _BATCH)]):
        for place, kind in types.items():
            kind.see([cells[place] for cells in batch])
    records.close()

    parsers: list[tuple[str, int, Callable[[str], Any]]] = []
    for place, name in enumerate(names):
        if place not in types:
            parsers.append((name, place, _text_or_chat))
        elif dialect["delimiter"] == ";" and types[place].may_be_european:
            line, cell = _first_cell(source, dialect, place, depends_on_locale)
            doubt = (
                "text or a number with a decimal comma" if "," in cell else "a decimal or in the thousands"
            )
            fix = "Save the file with commas between its cells, and write numbers as 1200.5."
            raise source.error(line, f"{name!r} is {cell!r}, which may be {doubt}. {fix}")
        elif header[place].strip() or not types[place].is_blank:  # not a mere separator at each line's end
            parsers.append((name, place, types[place].parser()))
            if types[place].is_text_like_numbers:
                line, cell = _first_cell(source, dialect, place, is_value_but_no_number)
                source.notes.append(
                    f"{source.where(line)}: {name!r} is {cell[:60]!r}, so the whole column is read as text. "
                    "If reward functions expect numbers, write each as 1200.5."
                )
    for line, cells in itertools.islice(_records(source, dialect), 1, None):
        try:
            yield line, {name: parse(cells[place]) for name, place, parse in parsers}
        except BadRow as error:
            raise source.error(line, error) from None


def _dialect(source: Source) -> dict[str, Any]:
    """From the header alone, since prompts are full of commas and quotes."""
    with source.open_text() as file:
        header = next((line for line in file if not _says_nothing(line)), "")[:_LONGEST_CELL]

    def fit(separator: str) -> tuple[bool, int, bool]:
        cells = next(csv.reader([header], delimiter=separator, skipinitialspace=True), [])
        usual = separator == ("\t" if source.path.suffix.lower() == ".tsv" else ",")
        return any(map(source.is_text_column, cells)), len(cells), usual

    separator = max(_SEPARATORS, key=fit)
    spaced = 0 < header.count(separator) == header.count(separator + " ")
    return {"delimiter": separator, "skipinitialspace": spaced}


def _says_nothing(line: str) -> bool:
    """Of a line above the header: a blank row, or Excel's `sep=;`."""
    return bool(re.fullmatch(rf'(?:"?sep=.)?[\s"{_SEPARATORS}]*', line))


def _records(source: Source, dialect: dict[str, Any]) -> Generator[tuple[int, list[str]], None, None]:
    """The header, then each row that is not blank, with the line that it starts on."""
    with source.open_text() as file:
        skipped = 0
        while (first := file.readline()) and _says_nothing(first):
            skipped += 1
        # Strict, or a quote that is left open would swallow rows, and one that starts a text would vanish.
        reader = csv.reader(itertools.chain([first], file), strict=True, **dialect)
        line, header = skipped + 1, None
        try:
            for cells in reader:
                if "".join(cells).strip() not in ("", "\x1a"):  # a DOS editor's Ctrl-Z
                    if header is None:
                        header = cells
                    elif len(cells) != len(header):
                        raise source.error(line, _ragged(cells, header, dialect["delimiter"]))
                    elif cells[0].lstrip("\ufeff") == header[0] and cells[1:] == header[1:]:
                        raise source.error(line, "the header is repeated, as in joined files. Remove it.")
                    yield line, cells
                line = skipped + reader.line_num + 1
        except csv.Error as error:
            fix = 'Put the whole cell in quotes, and write each " inside it as "".'
            raise source.error(line, f"a quote is out of place or left open ({error}). {fix}") from None


def _ragged(cells: list[str], header: list[str], separator: str) -> str:
    return (
        f"the row has {len(cells)} cell{'s' * (len(cells) != 1)}, and the header {len(header)}. "
        f"Put quotes around a cell that holds {separator!r} or a line break, and leave no cell out."
    )


def _text_or_chat(cell: str) -> Any:
    """Other JSON stays text, since it may well be what the model is asked about."""
    if "{" not in cell or not _LIST_OF_OBJECTS.match(cell):
        return cell or None
    try:
        chat = json.loads(cell)
    except (ValueError, RecursionError) as error:
        if not _CHAT.match(cell):
            return cell
        raise BadRow(f"the chat is not valid JSON ({error}). Write it with json.dumps.") from None
    return chat if "role" in chat[0] else cell


def _first_cell(
    source: Source, dialect: dict[str, Any], place: int, test: Callable[[str], bool]
) -> tuple[int, str]:
    rows = itertools.islice(_records(source, dialect), 1, None)
    return next((line, cells[place]) for line, cells in rows if test(cells[place]))
