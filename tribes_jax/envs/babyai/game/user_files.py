"""Reading the two files that a user may give the game."""

import codecs
from pathlib import Path

from tribes_jax.errors import InputError


def read_text(path: str | Path, flag: str, most_bytes: int) -> str:
    """UTF-8, or UTF-16 with its byte-order mark. Lines end in a bare newline."""
    try:
        file = Path(path).expanduser()
        if not file.is_file():
            raise InputError(f"{flag} {path} is not a file. Check the path.")
        with file.open("rb") as stream:
            data = stream.read(most_bytes + 1)
    except (OSError, RuntimeError) as error:
        raise InputError(f"Cannot read {flag} {path}: {error}. Check the path.") from None
    if len(data) > most_bytes:
        raise InputError(f"{flag} {path} is over the limit of {most_bytes:,} bytes. Check the path.")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{flag} {path} is not UTF-8 text. Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
