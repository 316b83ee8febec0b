"""A missing extra's command names where this copy came from."""

import importlib.metadata
import json
from types import SimpleNamespace

import pytest

from tribes_jax.extras import install_command


@pytest.mark.parametrize(
    ("origin", "command"),
    [
        ({"url": "file:///a/my%20clone", "dir_info": {"editable": True}}, "-e '/a/my clone[torch]'"),
        ({"url": "file:///a/t.whl", "archive_info": {}}, "'/a/t.whl[torch]'"),
        (
            {"url": "file:///a", "vcs_info": {"vcs": "git", "commit_id": "c0"}},
            "'tribes-jax[torch] @ git+file:///a@c0'",
        ),
        (None, '".[torch]" (in a clone of tribes-jax)'),
    ],
)
def test_the_command(monkeypatch, origin, command):
    recorded = SimpleNamespace(read_text=lambda name: origin and json.dumps(origin))
    monkeypatch.setattr(importlib.metadata, "distribution", lambda name: recorded)
    assert install_command("torch") == f"pip install {command}"
