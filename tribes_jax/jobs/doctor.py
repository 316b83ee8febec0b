"""The doctor job: in minutes, all that a long run will ask of a base and of this machine's devices."""

import dataclasses
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from tribes_jax import envs
from tribes_jax.jobs import build, doctor_text
from tribes_jax.jobs.checks import Check, Failed, Skipped, folder_for_torch, need_torch, run_check
from tribes_jax.jobs.config import Config
from tribes_jax.jobs.display import RANDOM_MARK, duration
from tribes_jax.jobs.export import export, load_for_scoring
from tribes_jax.jobs.hardware import local_device
from tribes_jax.jobs.plan import advice, make_plan, verdict
from tribes_jax.jobs.presets import override
from tribes_jax.jobs.verify import verify
from tribes_jax.rl.mesh import DATA_AXIS, make_mesh
from tribes_jax.rl.trainer import Trainer, TrainState
from tribes_jax.runs.checkpoints import Arrays, arrays_to_state, digest, leaves, state_to_arrays
from tribes_jax.runs.folder import open_run
from tribes_jax.runs.probes import probe_facts
from tribes_jax.runs.provenance import new_provenance
from tribes_jax.runs.writer import RunWriter
from tribes_models.base import Base

PARITY_LIMITS = {"float32": 1e-4, "bfloat16": 0.1}  # relative to the largest logit
DRIFT_LIMIT = 0.1  # in a decision's log-probability: half of the loss's default clip
_PARITY_TOKENS = 100  # more than one chunk of the delta rule, and no multiple of it
_SMALL_WORLD = {"env.units": 2, "env.ticks": 4}


def examine(config: Config) -> Iterator[Check]:
    """Each check as it ends. Nothing is left on the disk but the base's files in the hub's cache."""
    build.check_rollout(config, make_mesh(config.mesh))
    with tempfile.TemporaryDirectory(prefix="tribes-doctor-") as scratch:
        doctor = _Doctor(config, Path(scratch))
        # name: (check, the check that it cannot do without)
        checks: dict[str, tuple[Callable[[], str], str | None]] = {
            "memory": (doctor.check_memory, None),
            "base": (doctor.check_base, "memory"),
            "tokenizer": (doctor.check_phrases, "base"),
            "markers": (lambda: doctor_text.check_markers(doctor.base), "base"),
            "chat template": (lambda: doctor_text.check_chat_template(doctor.base), "base"),
            "parity": (doctor.check_parity, "base"),
            "drift": (doctor.check_drift, "base"),
            "update": (doctor.check_update, "base"),
            "save": (doctor.check_save, "update"),
            "export": (doctor.check_export, "save"),
            "PEFT": (doctor.check_peft, "export"),
        }
        passed: set[str | None] = {None}
        for name, (check, needs) in checks.items():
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
        self.world = envs.build(config.env)
        self._trainers: dict[str, Trainer] = {}  # at most one, by its dtype
        self._verified: Iterator[Check] = iter(())

    def check_memory(self) -> str:
        """Of the real run, and before any weights are fetched."""
        plan = make_plan(self.config, local_device(), jax.device_count())
        if not plan.fits:
            raise Failed(" ".join([verdict(plan), *advice(plan)]))
        return verdict(plan)

    def check_base(self) -> str:
        self.config, self.base = build.resolve(self.config)
        revision = f" at {self.base.revision[:12]}" if self.base.revision else ""
        found = f"its shape is known  {RANDOM_MARK}" if self.base.random_weights else "every tensor is there."
        return f"{self.base.name}{revision}: {found}"

    def check_phrases(self) -> str:
        states = np.concatenate(probe_facts(self.world))
        return doctor_text.check_phrases(self.base, self.world.wording(), list(states))

    def check_parity(self) -> str:
        need_torch()
        from tribes_jax.runs import torch_policy

        prompt = build.build_agent(self.config, self.base).prompt
        row = [token for slot in prompt.rows.slots for token in slot[-1]]
        tokens = np.resize([*prompt.prefix, *row], (1, _PARITY_TOKENS))
        model, dtype = load_for_scoring(self.base)
        ours = np.asarray(jax.jit(lambda model, tokens: model.logits(tokens))(model, tokens))
        del model
        with folder_for_torch(self.base, dtype) as folder:
            theirs = torch_policy.logits(torch_policy.load_base(folder, dtype), tokens)
        gap, limit = np.abs(ours - theirs).max() / np.abs(theirs).max(), PARITY_LIMITS[dtype]
        result = f"Logits in {dtype} are within {gap:.1e} of transformers', relative to the largest"
        if not gap <= limit:
            raise Failed(
                f"{result}, but the limit is {limit:g}. Do not train on this base with these devices."
            )
        return f"{result} (limit {limit:g})."

    def check_drift(self) -> str:
        trainer = self._trainer("bfloat16")
        fresh = trainer.init(self.config.seed)
        banks = arrays_to_state(_opinionated(state_to_arrays(fresh.banks)), fresh.banks)
        metrics = jax.device_get(trainer.update(fresh._replace(banks=banks))[1])
        if metrics["skipped_steps"]:
            raise Failed("In bfloat16 the gradient is not finite. Use --model.dtype float32.")
        drift = float(metrics["sampler_drift"])
        result = (
            f"In bfloat16, the sampler's and the trainer's log-probabilities differ by {drift:.1e} "
            f"on average over {metrics['decisions']} decisions"
        )
        if not drift <= DRIFT_LIMIT:
            raise Failed(f"{result}, but the limit is {DRIFT_LIMIT}. Use --model.dtype float32.")
        return f"{result} (limit {DRIFT_LIMIT})."

    def check_update(self) -> str:
        started, dtype = time.perf_counter(), self.config.model.dtype
        trainer = self._trainer(dtype)
        fresh = trainer.init(self.config.seed)
        self.state, metrics = trainer.update(fresh)
        metrics = jax.device_get(metrics)
        if metrics["skipped_steps"] or not np.isfinite(metrics["loss"]):
            raise Failed(f"In {dtype} the gradient is not finite. Check the base's weights, or use float32.")
        before, after = (dict(leaves(state_to_arrays(own.banks["lora"]))) for own in (fresh, self.state))
        for n, team in enumerate(self.world.teams):
            if all(np.array_equal(before[name][n], after[name][n]) for name in before):
                raise Failed(f"The adapter of {team} did not change. Is --optim.lr 0?")
        for leaf in jax.tree.leaves(self.state.banks):
            if any(
                not np.array_equal(shard.data, leaf.addressable_data(0)) for shard in leaf.addressable_shards
            ):
                raise Failed(
                    "The devices hold different banks after one update. Check the links between them."
                )
        mesh = " × ".join(map(str, trainer.mesh.shape.values()))
        return (
            f"{metrics['decisions']} decisions in {dtype} on a {mesh} mesh changed every bank, alike on all "
            f"devices. With loading and compiling it took {duration(time.perf_counter() - started)}."
        )

    def check_save(self) -> str:
        base, arrays = self.base, state_to_arrays(self.state)
        facts = {"id": base.name, "revision": base.revision, "random_weights": base.random_weights}
        world = {"name": self.world.name, "version": self.world.version}
        writer = RunWriter(self.run, new=True)
        try:
            provenance = new_provenance(facts | {"weight_digest": base.digest()}, world, {})
            writer.begin(self._small(self.config.model.dtype).to_json(), provenance)
            writer.save_first(1, arrays)
        finally:
            writer.close()
        restored = state_to_arrays(arrays_to_state(open_run(self.run).arrays(), self.state))
        if digest(restored) != digest(arrays):
            raise Failed("A checkpoint came back unlike the state that was saved. Check the disk.")
        return "A checkpoint came back to the devices bit for bit."

    def check_export(self) -> str:
        model = self._trainers.pop(self.config.model.dtype).model
        export(self.run, self.export, "peft", loaded=model)
        self._verified = verify(self.export)
        return " ".join(_detail(next(self._verified)) for _ in ("manifest", "tensors"))

    def check_peft(self) -> str:
        return _detail(next(self._verified))

    def _trainer(self, dtype: str) -> Trainer:
        if dtype not in self._trainers:
            self._trainers.clear()  # two copies of the base may not fit
            self._trainers[dtype] = build.build_trainer(self._small(dtype), self.base)
        return self._trainers[dtype]

    def _small(self, dtype: str) -> Config:
        """One optimizer step, so that every decision is scored again by the weights that made it."""
        config, known = self.config, self.config.flat()
        settings: dict[str, Any] = {
            name: min(value, known[name]) for name, value in _SMALL_WORLD.items() if name in known
        }
        settings |= {"rollout.worlds": 2 * make_mesh(config.mesh).shape[DATA_AXIS], "rollout.group_size": 2}
        settings |= {"optim.minibatches": 1, "optim.epochs": 1, "agent.row_lengths": 1}
        small = override(config, settings)
        return dataclasses.replace(small, model=dataclasses.replace(config.model, dtype=dtype))


def _opinionated(banks: Arrays) -> Arrays:
    """Banks like trained ones. A fresh head is almost uniform, and would hide any drift."""
    generator = np.random.default_rng(0)

    def noise(like: np.ndarray, size: float) -> np.ndarray:
        return size * generator.standard_normal(like.shape, np.float32)

    query = banks["head"]["query"]
    query["weight"] = noise(query["weight"], query["weight"].shape[-1] ** -0.5)
    for factor in banks["lora"].values():
        factor["b"] = noise(factor["b"], 0.003)
    return banks


def _detail(check: Check) -> str:
    if check.outcome != "pass":
        raise (Skipped if check.outcome == "skip" else Failed)(check.detail)
    return check.detail
