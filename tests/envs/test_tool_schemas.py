import json
import random
import subprocess
import sys
from enum import Enum
from functools import partial
from typing import Any, Literal

import pytest
from transformers.utils import get_json_schema

from tribes_jax.envs.text.tool_schemas import tool_schema
from tribes_jax.errors import InputError


class Drink(Enum):
    TEA = "tea"
    NONE = 0


class Shop:
    def buy(self, item: "str", *, count: int = 1) -> Drink:
        """Buy something.

        It may take a while.

        Args:
            count (int): How many,
                at most: 3.

            item:
                What to buy. (choices: ["tea ", "cake"])

        Returns:
            What was bought,
            if anything.

        Raises:
            KeyError: If it is sold out.
        """

    @classmethod
    async def close(cls) -> "Shop":
        """Close the shop."""


@pytest.mark.parametrize("function", [Shop.buy, Shop().buy, Shop.close])
def test_a_method_has_transformers_schema(function):
    assert json.dumps(tool_schema(function)) == json.dumps(get_json_schema(function))


def random_hint(generator, depth=0):
    plain = [int, float, str, bool, list, dict, tuple, Any, Drink, Literal["a", "b"], Literal[1, None, "a"]]
    if depth == 2 or generator.random() < 0.4:
        return generator.choice(plain)
    one, other = (random_hint(generator, depth + 1) for _ in range(2))
    return generator.choice([list[one], dict[str, one], tuple[one, other], one | other, one | None])


def test_any_function_has_transformers_schema_key_for_key():
    generator = random.Random(0)
    words = [
        "A word.",
        "Two\n        lines.",
        "With: a colon",
        "Deep\n        note: too",
        'Pick (Choices: [1, "a"])',
    ]
    for _ in range(300):

        def tool(a, b, c=None):
            pass

        names = ["a", "b", "c", "return"][: generator.randint(3, 4)]
        tool.__annotations__ = {name: random_hint(generator) for name in names}
        lines = [f"    {name}{generator.choice(['', ' (int)'])}: {generator.choice(words)}" for name in "cab"]
        ending = generator.choice(
            ["", "\n\nReturns:\n    It.", "\nRaises:\n    Error: never", "\nReturns: it"]
        )
        tool.__doc__ = "Do it.\n\nArgs:\n" + generator.choice(["\n", "\n\n"]).join(lines) + ending
        assert json.dumps(tool_schema(tool)) == json.dumps(get_json_schema(tool)), tool.__doc__


def function(docstring, **hints):
    def tool(a):
        pass

    tool.__doc__, tool.__annotations__ = docstring, hints
    return tool


def spread(*a: int):
    """Do it."""


DESCRIBED = "Do it.\n\nArgs:\n    a: A thing."


@pytest.mark.parametrize(
    ("tool", "reason"),
    [
        (function(None, a=int), "no docstring"),
        (function(DESCRIBED), "argument a has no type hint"),
        (function("Do it.", a=int), "does not describe a"),
        (function(DESCRIBED, a=Shop), "Shop has no JSON schema"),
        (function(DESCRIBED, a=tuple[int, ...]), "has no JSON schema"),
        (function(DESCRIBED, a="Missing"), "cannot be read.*Missing"),
        (function(DESCRIBED + " (choices: a, b)", a=str), "must be a JSON list"),
        (spread, "by its name"),
        (partial(spread), "not a function with a name"),
    ],
)
def test_a_function_that_cannot_be_described_is_refused(tool, reason):
    with pytest.raises(InputError, match=f"cannot be a tool: .*{reason}"):
        tool_schema(tool)


def test_a_schema_needs_neither_transformers_nor_torch():
    code = "import sys, tribes_jax.envs.text.tool_schemas\n"
    code += "sys.exit(bool({'torch', 'transformers'} & {*sys.modules}))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
