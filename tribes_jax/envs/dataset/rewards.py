"""Reward functions with the interface of TRL's GRPOTrainer, or of verl's `compute_score`."""

import asyncio
import copy
import inspect
import json
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from tribes_jax.envs.text.user_code import Hung, call_here, describe, result_of, schedule
from tribes_jax.errors import InputError, RunError
from tribes_jax.imports import import_callable

_GIVEN = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
_VERL = ("data_source", "solution_str", "ground_truth", "extra_info")


@dataclass(frozen=True)
class TrainerState:
    """The fields of transformers' TrainerState that a reward can depend on."""

    global_step: int
    max_steps: int
    epoch: float


class Scored(NamedTuple):
    rewards: dict[str, float]  # unweighted, of the functions that apply
    total: float
    extra: dict[str, Any]  # from log_extra


def function_names(paths: Sequence[str]) -> list[str]:
    """Each function's own name, with its module where two share one."""
    names = [path.partition(":")[2] for path in paths]
    pairs = zip(paths, names, strict=True)
    return [name if names.count(name) == 1 else path.replace(":", ".") for path, name in pairs]


class RewardFunctions:
    """`columns` are those that every row has."""

    def __init__(
        self, paths: Sequence[str], weights: Sequence[float], columns: Collection[str], seconds: float
    ) -> None:
        if not paths:
            raise InputError("Say how replies are scored: --env.rewards package.module:function.")
        names = function_names(paths)
        self._functions = {
            name: _by_keyword(import_callable(path, "--env.rewards"), name, columns)
            for name, path in zip(names, paths, strict=True)
        }
        self._weights = dict(zip(names, weights or [1.0] * len(names), strict=True))
        self._seconds = seconds
        self._logged: dict[str, list[float]] = defaultdict(list)

    def score(
        self,
        rows: Sequence[Mapping[str, Any]],
        completions: Sequence[Any],
        completion_ids: Sequence[Sequence[int]],
        state: TrainerState,
    ) -> list[Scored]:
        batch: dict[str, Any] = {name: [row[name] for row in rows] for name in rows[0] if name != "prompt"}
        batch |= {"prompts": [row["prompt"] for row in rows], "completions": list(completions)}
        batch["completion_ids"] = [list(ids) for ids in completion_ids]
        extras: list[dict[str, Any]] = [{} for _ in rows]

        def log_extra(column: str, values: Sequence[Any]) -> None:
            for extra, value in zip(extras, values, strict=True):
                extra[str(column)] = json.loads(json.dumps(value, default=str))

        hooks = {"trainer_state": state, "log_extra": log_extra, "log_metric": self._log_metric}
        results, running = {}, {}
        for name, function in self._functions.items():
            call = partial(function, **copy.deepcopy(batch), **hooks)  # a function may edit what it gets
            results[name] = self._named(name, call_here, call)
            if inspect.isawaitable(results[name]):
                running[name] = schedule(results[name])
        for name, future in running.items():
            results[name] = self._named(name, lambda what, own, limit: result_of(own, what, limit), future)
        columns = {name: _numbers(name, result, len(rows)) for name, result in results.items()}
        scored = []
        for number, extra in enumerate(extras):
            found = {name: own[number] for name, own in columns.items() if not math.isnan(own[number])}
            scored.append(Scored(found, sum(self._weights[name] * found[name] for name in found), extra))
        return scored

    def logged_metrics(self) -> dict[str, float]:
        """The mean of what `log_metric` got since the last call."""
        logged, self._logged = self._logged, defaultdict(list)
        return {f"logged/{name}": sum(values) / len(values) for name, values in logged.items()}

    def _log_metric(self, name: str, value: float) -> None:
        self._logged[str(name)].append(float(value))

    def _named(self, name: str, finish: Callable[[str, Any, float], Any], work: Any) -> Any:
        what = f"The reward function {name}"
        try:
            return finish(what, work, self._seconds)
        except Hung:
            raise
        except (Exception, SystemExit) as error:
            raise RunError(f"{what} raised {describe(error)}") from error


def _by_keyword(function: Callable, name: str, columns: Collection[str]) -> Callable:
    """`function`, taking all of TRL's keywords. Without **kwargs of its own it gets those that it names."""
    if inspect.isclass(function):
        raise InputError(f"The reward function {name} is a class. Give an instance of it, or a function.")
    parameters = inspect.signature(function).parameters
    if {"solution_str", "ground_truth"} <= parameters.keys() and "solution_str" not in columns:
        return _from_verl(_taking(function, name, _VERL), name, columns)
    return _taking(function, name, [*_GIVEN, *(column for column in columns if column != "prompt")])


def _taking(function: Callable, name: str, given: Sequence[str]) -> Callable:
    parameters = inspect.signature(function).parameters.values()
    for own in parameters:
        required = own.default is own.empty and own.kind not in (own.VAR_POSITIONAL, own.VAR_KEYWORD)
        if required and (own.name not in given or own.kind is own.POSITIONAL_ONLY):
            raise InputError(
                f"The reward function {name} needs the argument {own.name!r}, but it is called with the "
                f"keywords {', '.join(given)}. Rename the argument, or add that column to the data."
            )
    if any(own.kind is own.VAR_KEYWORD for own in parameters):
        return function
    wanted = {own.name for own in parameters}
    return lambda **keywords: function(**{key: keywords[key] for key in keywords if key in wanted})


def _from_verl(function: Callable, name: str, columns: Collection[str]) -> Callable:
    """verl scores one reply at a time, and keeps the answer in the column `reward_model`."""
    if not {"reward_model", "ground_truth"} & {*columns}:
        raise InputError(f"The reward function {name} needs a column `ground_truth` or `reward_model`.")

    def one(completion: Any, row: Mapping[str, Any]) -> Any:
        text = completion if isinstance(completion, str) else "\n".join(own["content"] for own in completion)
        truth = row["ground_truth"] if "ground_truth" in row else row["reward_model"]["ground_truth"]
        others = {key: row.get(key) for key in ("data_source", "extra_info")}
        return function(solution_str=text, ground_truth=truth, **others)

    def batched(completions: Sequence[Any], **keywords: Any) -> Any:
        own_columns = keywords.keys() - _GIVEN
        rows = ({key: keywords[key][n] for key in own_columns} for n in range(len(completions)))
        results = list(map(one, completions, rows))
        return gathered(results) if inspect.isawaitable(results[0]) else scores(results)

    async def gathered(results: Sequence[Any]) -> list[Any]:
        return scores(await asyncio.gather(*results))

    def scores(results: Sequence[Any]) -> list[Any]:
        return [own["score"] if isinstance(own, Mapping) else own for own in results]

    return batched


def _numbers(name: str, result: Any, count: int) -> list[float]:
    """NaN where the function does not apply."""
    try:
        values = [] if isinstance(result, str | Mapping) else list(result)
        numbers = [math.nan if own is None else float(own) for own in values if not isinstance(own, str)]
    except (TypeError, ValueError):
        numbers = []
    if len(numbers) != count or any(map(math.isinf, numbers)):
        raise RunError(
            f"The reward function {name} returned {repr(result)[:200]}. It must return a list with a finite "
            f"number, or None, for each of the {count} completions."
        )
    return numbers
