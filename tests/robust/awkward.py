"""Text that people and models do write, and that means something to some reader of it."""

import csv
import re
import shlex
import subprocess
from html.parser import HTMLParser

from markdown_it import MarkdownIt

TEXTS = [
    "<b>a</b><img src=x>",
    "</script></title></pre><!--",
    'it\'s "b" &amp; c',
    "# a *b* [c](d) | e_",
    "`a` ```\n```",
    "a\n\n- b\r\n\tc",
    "=1+1",
    "+a",
    "-a",
    " @a;b;c;d;e;f",
    "~a",
    "\x1b[2J\x1b]0;a\x07\x9b",
    "эхо 学習 صدى \u202e",
    "caf\udce9",  # a Latin-1 byte in a path
    "a b $HOME $a_{ \\",
    "{{ 7 }} {% a %} %s {0}",
]
ALL = "=" + " ".join(TEXTS)
CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e\ud800-\udfff]")


def as_name(text):
    return text.replace("/", "")


def elements(page):
    """The tags of a page, each with the names of its attributes."""
    found, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, [name for name, _ in attributes]))
    parser.handle_endtag = parser.handle_comment = found.append
    parser.feed(page.decode())
    return found


def blocks(markdown):
    markdown.encode()
    assert not CONTROL.search(markdown)
    tokens = MarkdownIt("commonmark").enable("table").parse(markdown)
    return [(token.type, [child.type for child in token.children or ()]) for token in tokens]


def sheet(path):
    """The rows of a CSV file, which must be square and hold no formula."""
    with path.open(encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file)
    assert len(set(header)) == len(header) and {len(row) for row in rows} == {len(header)}
    for cell in (cell for row in (header, *rows) for cell in row):
        assert not CONTROL.search(cell), repr(cell)
        if cell.lstrip().startswith(("=", "+", "-", "@")):
            float(cell)
    return [dict(zip(header, row, strict=True)) for row in rows]


def pasted(command):
    """The words that a shell makes of a printed command."""
    assert not CONTROL.search(command)
    printed = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {command.strip()}"])
    words = printed.decode(errors="surrogateescape").split("\0")[:-1]
    assert "$'" in command or "\\\n" in command or shlex.split(command) == words
    return words
