"""Python functions that a model may call."""

from collections.abc import Sequence
from functools import partial

from tribes_jax.envs.text.tool_schemas import tool_schema
from tribes_jax.envs.text.user_code import Caller, Hung
from tribes_jax.envs.text_protocol import ToolCall, ToolResult
from tribes_jax.errors import InputError
from tribes_jax.imports import import_callable


class Tools:
    def __init__(self, paths: Sequence[str]) -> None:
        functions = [import_callable(path, "--env.tools") for path in paths]
        self.schemas = tuple(map(tool_schema, functions))
        names = [schema["function"]["name"] for schema in self.schemas]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise InputError(f"--env.tools has two functions named {twice}. Rename one.")
        self._functions = dict(zip(names, functions, strict=True))

    def answer(self, call: ToolCall, caller: Caller) -> tuple[ToolResult, bool]:
        """The result as TRL words it, and whether the call failed. The model reads a failure too."""
        error = call.error or (None if call.name in self._functions else f"Tool {call.name} not found.")
        if error is None:
            try:
                result = caller.call(
                    f"The tool {call.name}", partial(self._functions[call.name], **call.arguments)
                )
                return ToolResult(str(result), call.name), False
            except Hung:
                raise
            except (Exception, SystemExit) as raised:
                error = str(raised)
        return ToolResult(str({"error": error}), call.name), True
