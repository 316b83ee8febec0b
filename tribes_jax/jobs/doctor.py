"""The doctor job: a smoke test of everything that a long run needs from a base model and these devices."""

import contextlib
import dataclasses
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from tribes_jax.config.presets import override
from tribes_jax.config.schema import Config
from tribes_jax.hardware import local_device
from tribes_jax.jobs.export import export
from tribes_jax.jobs.verify import folder_for_torch, verify, within
from tribes_jax.methods import language_method, method_of
from tribes_jax.methods.base_model import load_for_scoring
from tribes_jax.methods.checks import Check, Failed, Skipped, need_torch, run_check
from tribes_jax.methods.plan import advice, make_plan, verdict
from tribes_jax.rl.mesh import DATA_AXIS, make_mesh
from tribes_jax.rl.state import TrainState
from tribes_jax.runs.checkpoints import Arrays, arrays_to_state, digest, leaves, state_to_arrays
from tribes_jax.runs.folder import open_run
from tribes_jax.runs.provenance import base_facts, new_provenance
from tribes_jax.runs.writer import RunWriter
from tribes_jax.terminal import RANDOM_MARK, duration
from tribes_models.base import Base

PARITY_LIMITS = {"float32": 1e-4, "bfloat16": 0.1}  # relative to the largest logit
DRIFT_LIMIT = 0.1  # in a decision's log-probability: half of the loss's default clip
_PARITY_TOKENS = 100  # more than one chunk of the delta rule, and no multiple of it


def examine(config: Config) -> Iterator[Check]:
    """Yields each check when it is done. Only the base's files in the hub's cache stay on the disk."""
    make_mesh(config.mesh)
    with tempfile.TemporaryDirectory(prefix="tribes-doctor-") as scratch:
        passed: set[str | None] = {None}
        for name, (check, needs) in _Doctor(config, Path(scratch)).checks().items():
            blocked = Check(name, "skip", f"The check `{needs}` has to pass first.")
            result = run_check(name, check) if needs in passed else blocked
            if result.outcome == "pass":
                passed.add(name)
            yield result


class _Doctor:
    base: Base
    state: TrainState

    def __init__(self, config: Config, scratch: Path) -> None:
        self.config, self.run, self.export = config, scratch / "run", scratch / "export"
        self._trainers: dict[str, Any] = {}  # at most one, by its dtype
        self._verified: Iterator[Check] = iter(())

    def checks(self) -> dict[str, tuple[Callable[[], str], str | None]]:
        """By name: a check, and the one that has to pass before it."""
        if not self.config.agent.traits.has_base:
            return {
                "memory": (self.check_learners, None),
                "update": (self.check_block, "memory"),
                "save": (self.check_save, "update"),
            }
        method = language_method(self.config)
        method.check(self.config)
        return {
            "memory": (self.check_memory, None),
            "base": (self.check_base, "memory"),
            **({"endpoint": (self.check_endpoint, None)} if self.config.agent.traits.generates else {}),
            **{name: (partial(self._on_base, check), "base") for name, check in method.checks().items()},
            "parity": (self.check_parity, "base"),
            "drift": (self.check_drift, "base"),
            "update": (self.check_update, "base"),
            "save": (self.check_save, "update"),
            "export": (self.check_export, "save"),
            "PEFT": (self.check_peft, "export"),
        }

    @cached_property
    def world(self) -> Any:
        return method_of(self.config).world(self.config)

    def check_learners(self) -> str:
        self._learners = method_of(self.config).prepare(self.config, lambda _warning: None)
        return f"There is room for {self._learners.size}."

    def check_block(self) -> str:
        started, trainer = time.perf_counter(), self._learners.load()
        fresh = trainer.init(self.config.seed)
        self.state, metrics = trainer.update(fresh)
        if metrics["skipped_steps"] or not np.isfinite(metrics["loss"]):
            raise Failed("The learners' values are not finite. Lower --learner.lr.")
        if digest(state_to_arrays(fresh.banks)) == digest(state_to_arrays(self.state.banks)):
            raise Failed("An update did not change the learners. Check this installation of JAX.")
        seconds = duration(time.perf_counter() - started)
        return f"The first {metrics['env_steps']:,.0f} steps took {seconds}, with compiling."

    def check_endpoint(self) -> str:
        if not method_of(self.config).call_endpoint(self.config):
            raise Skipped("No endpoint plays.")
        return "It answered one trial call. In the checks below, a bot or the base takes its seats."

    def check_memory(self) -> str:
        """Of the real run, and before any weights are fetched."""
        plan = make_plan(self.config, local_device(), jax.device_count())
        if not plan.may_fit:
            raise Failed(" ".join([verdict(plan), *advice(plan)]))
        return verdict(plan)

    def check_base(self) -> str:
        self.config, self.base = language_method(self.config).resolve(self.config)
        revision = f" at {self.base.revision[:12]}" if self.base.revision else ""
        found = f"its shape is known  {RANDOM_MARK}" if self.base.random_weights else "every tensor is there."
        return f"{self.base.name}{revision}: {found}"

    def check_parity(self) -> str:
        need_torch()
        from tribes_jax.runs import torch_policy

        row = language_method(self.config).sample_tokens(self.config, self.base)
        tokens = np.resize(row, (1, _PARITY_TOKENS))
        model, dtype = load_for_scoring(self.base)
        ours = np.asarray(jax.jit(lambda model, tokens: model.logits(tokens))(model, tokens))
        del model
        with folder_for_torch(self.base, dtype) as folder:
            theirs = torch_policy.logits(torch_policy.load_base(folder, dtype), tokens)
        gap, limit = np.abs(ours - theirs).max() / np.abs(theirs).max(), PARITY_LIMITS[dtype]
        result = f"Logits in {dtype} are within {gap:.1e} of transformers', relative to the largest"
        return within(gap, limit, result, "Do not train on this base with these devices.") + "."

    def check_drift(self) -> str:
        trainer = self._trainer("bfloat16")
        fresh = trainer.init(self.config.seed)
        banks = arrays_to_state(_perturbed(state_to_arrays(fresh.banks)), fresh.banks)
        metrics = jax.device_get(trainer.update(fresh._replace(banks=banks))[1])
        if metrics["skipped_steps"]:
            raise Failed("In bfloat16 the gradient is not finite. Use --model.dtype float32.")
        drift = float(metrics["sampler_drift"])
        result = (
            f"In bfloat16, the sampler's and the trainer's log-probabilities differ by {drift:.1e} "
            f"on average over {metrics['decisions']} decisions"
        )
        return within(drift, DRIFT_LIMIT, result, "Use --model.dtype float32.") + "."

    def check_update(self) -> str:
        started, dtype = time.perf_counter(), self.config.model.dtype
        trainer = self._trainer(dtype)
        fresh = trainer.init(self.config.seed)
        self.state, metrics = trainer.update(fresh)
        metrics = jax.device_get(metrics)
        if metrics["skipped_steps"] or not np.isfinite(metrics["loss"]):
            raise Failed(f"In {dtype} the gradient is not finite. Check the base's weights, or use float32.")
        before, after = (dict(leaves(state_to_arrays(own.banks["lora"]))) for own in (fresh, self.state))
        teams = self.world.teams
        same = [
            team
            for n, team in enumerate(teams)
            if all(np.array_equal(before[own][n], after[own][n]) for own in before)
        ]
        # In so few episodes, a speaker may get no turn.
        if len(same) == len(teams) or (same and not self.config.agent.traits.generates):
            raise Failed(f"The adapter of {same[0]} did not change. Is --optim.lr 0?")
        for leaf in jax.tree.leaves(self.state.banks):
            first = leaf.addressable_data(0)
            if not all(np.array_equal(shard.data, first) for shard in leaf.addressable_shards):
                raise Failed("The devices hold different banks after one update. Check their interconnect.")
        mesh = " × ".join(map(str, trainer.mesh.shape.values()))
        return (
            f"{metrics['decisions']} decisions in {dtype} on a {mesh} mesh changed every bank, alike on all "
            f"devices. With loading and compiling it took {duration(time.perf_counter() - started)}."
        )

    def check_save(self) -> str:
        config, facts, arrays = self.config, None, state_to_arrays(self.state)
        if config.agent.traits.has_base:
            config, base = self._small(config.model.dtype), self.base
            facts = base_facts(base, base.digest())
        world = {"name": self.world.name, "version": self.world.version}
        with contextlib.closing(RunWriter(self.run, new=True)) as run:
            run.begin(config.to_json(), new_provenance(facts, world, {}))
            run.save_first(1, arrays)
        restored = state_to_arrays(arrays_to_state(open_run(self.run).arrays(), self.state))
        if digest(restored) != digest(arrays):
            raise Failed("A restored checkpoint differs from the state that was saved. Check the disk.")
        return "A checkpoint was saved and restored to the devices bit for bit."

    def check_export(self) -> str:
        model = self._trainers.pop(self.config.model.dtype).model
        export(self.run, self.export, "peft", loaded=model)
        self._verified = verify(self.export)
        return " ".join(_detail(next(self._verified)) for _ in ("manifest", "tensors"))

    def check_peft(self) -> str:
        return _detail(next(self._verified))

    def _on_base(self, check: Callable[[Config, Base], str]) -> str:
        return check(self.config, self.base)

    def _trainer(self, dtype: str) -> Any:
        if dtype not in self._trainers:
            self._trainers.clear()  # two copies of the base may not fit
            training = method_of(self.config).prepare(self._small(dtype), lambda _warning: None)
            self._trainers[dtype] = training.load()
        return self._trainers[dtype]

    def _small(self, dtype: str) -> Config:
        """One optimizer step, so that all of the update is on-policy."""
        config = method_of(self.config).trial(self.config)
        caps = {f"env.{name}": most for name, most in config.env.world_spec.trial.items()}
        caps["agent.max_reply_tokens"] = 16
        settings: dict[str, Any] = {name: min(most, config.flat()[name]) for name, most in caps.items()}
        settings |= {"rollout.worlds": 2 * make_mesh(config.mesh).shape[DATA_AXIS], "rollout.group_size": 2}
        settings |= {"optim.minibatches": 1, "optim.epochs": 1, "agent.row_lengths": 1, "league.share": 0}
        if config.agent.traits.generates:  # so few episodes may all tie, and then only ECHO has a gradient
            settings["loss.echo"] = config.loss.echo or 0.1
            if self.world.speakers[1:]:  # a seat with one turn has no reply for ECHO to predict
                settings["loss.entropy"] = config.loss.entropy or 0.01
        small = override(config, settings)
        return dataclasses.replace(small, model=dataclasses.replace(config.model, dtype=dtype))


def _perturbed(banks: Arrays) -> Arrays:
    """Random weights of a trained size. A fresh head is almost uniform, and would hide any drift."""
    generator = np.random.default_rng(0)

    def noise(like: np.ndarray, size: float) -> np.ndarray:
        return size * generator.standard_normal(like.shape, np.float32)

    if "head" in banks:
        query = banks["head"]["query"]
        query["weight"] = noise(query["weight"], query["weight"].shape[-1] ** -0.5)
    for factor in banks["lora"].values():
        factor["b"] = noise(factor["b"], 0.003)
    return banks


def _detail(check: Check) -> str:
    if check.outcome != "pass":
        raise (Skipped if check.outcome == "skip" else Failed)(check.detail)
    return check.detail
