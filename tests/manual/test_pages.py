"""The manual's links lead somewhere, its flags exist, and the commands that fit this machine run."""

import contextlib
import os
import pkgutil
import re
import subprocess
import sys

import pytest

from tests.manual.pages import PAGES, ROOT, arguments, blocks, fits, lines
from tribes_jax.cli.main import COMMANDS, main
from tribes_jax.config.presets import preset_files


def has_code(page):
    return any(
        language == "python" or (language == "sh" and any(map(fits, lines(block))))
        for language, block in blocks(page)
    )


def test_links_lead_to_files_and_headings():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text(encoding="utf-8")):
            name, _, anchor = target.partition("#")
            file = page.parent / name if name else page
            assert file.exists(), f"{page.name}: {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", file.read_text(encoding="utf-8"), re.MULTILINE)
                anchors = {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
                assert anchor in anchors, f"{page.name}: {target}"


def test_every_import_and_dotted_name_of_ours_exists():
    text = "\n".join(page.read_text(encoding="utf-8") for page in PAGES)
    names = set(re.findall(r"(?<![/\w])tribes_(?:jax|models)(?:\.\w+)+", text))
    for module, imported in re.findall(r"^from (tribes_\S+) import ([\w, ]+)", text, re.MULTILINE):
        names |= {f"{module}.{name.strip()}" for name in imported.split(",")}
    assert len(names) > 15 and all(pkgutil.resolve_name(name) is not None for name in names)


def test_the_contents_list_every_page():
    contents = ROOT / "docs/README.md"
    listed = set(re.findall(r"\]\(([\w-]+\.md)", contents.read_text(encoding="utf-8")))
    assert listed == {page.name for page in PAGES[1:] if page != contents}


def test_every_command_names_flags_and_presets_that_exist(capsys):
    flags = {}
    for command in COMMANDS:
        with contextlib.suppress(SystemExit):
            main([command, "--help", "all"])
        flags[command] = set(re.findall(r"--[\w.-]*\w", capsys.readouterr().out))
    for world in ("dataset", "reasoning-gym", "textarena"):
        with contextlib.suppress(SystemExit):
            main(["train", "--env.name", world, "--help", "env"])
        flags["train"] |= set(re.findall(r"--[\w.-]*\w", capsys.readouterr().out))
    written = [line for page in PAGES for kind, text in blocks(page) if kind == "sh" for line in lines(text)]
    commands = list(filter(None, map(arguments, written)))
    assert len(commands) > 60
    for command, *words in commands:
        assert command == "study" or {word for word in words if word.startswith("--")} <= flags[command], (
            words
        )
        config = words[words.index("--config") + 1] if "--config" in words else "tribes-tiny"
        assert config in preset_files() or config.endswith((".toml", ".json")), config


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(has_code, PAGES)), ids=lambda page: page.stem)
def test_its_code_runs(page, tmp_path):
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, "-m", "tests.manual.pages", page],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": paths, "WANDB_MODE": "offline"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-3000:]
