"""Some of reasoning-gym's scorers run the answer as code. They only get answers that can do nothing."""

import ast
import functools
import inspect
import re
from collections.abc import Callable

_DATA = (ast.Expression, ast.Constant, ast.List, ast.Tuple, ast.Name, ast.Load, ast.UnaryOp, ast.USub)
_FORMULA = re.compile(r"[A-Za-z0-9\s+\-*/^(),.]*", re.ASCII)  # no strings, which SymPy would run too
_WORD = re.compile(r"\.?\s*[A-Za-z][A-Za-z0-9]*")
_MATHS = re.compile(r"[A-Za-z]\d*|a?(sin|cos|tan|cot|sec|csc)h?|exp|log|ln|sqrt|Abs|abs|pi|Rational")


def is_inert(answer: str, generator: type) -> bool:
    """Whether the scorer of this class of tasks may be given this answer."""
    return all(check(answer) for check in _checks(generator))


@functools.cache
def _checks(generator: type) -> list[Callable[[str], bool]]:
    source = inspect.getsource(generator.score_answer)  # type: ignore[attr-defined]
    uses = {r"\beval\((?!entry)": _is_data, r"\b(parse_expr|sympify)\(": _is_formula}
    return [check for pattern, check in uses.items() if re.search(pattern, source)]


def _is_data(answer: str) -> bool:
    try:
        return all(isinstance(node, _DATA) for node in ast.walk(ast.parse(answer.strip(), mode="eval")))
    except (SyntaxError, ValueError):  # so `eval` cannot run it either
        return True
    except (MemoryError, RecursionError):
        return False


def _is_formula(answer: str) -> bool:
    words = (word.strip() for word in _WORD.findall(answer))
    return bool(_FORMULA.fullmatch(answer)) and all(map(_MATHS.fullmatch, words))
