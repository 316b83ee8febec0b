"""Setting up training: a new run, a resume, a fork, or a warm start from another run's weights."""

import dataclasses
import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tribes_jax.config import resume
from tribes_jax.config.presets import DEFAULT_PRESET, describe_source, run_config, stored_config
from tribes_jax.config.schema import Config, flag
from tribes_jax.config.trust import code_names
from tribes_jax.config.values import show
from tribes_jax.envs.text_protocol import POLICY
from tribes_jax.errors import InputError
from tribes_jax.files import write_json
from tribes_jax.jobs.devices import Devices, quickest_cpu_devices, start_devices
from tribes_jax.jobs.hosts import Cluster, Hosts
from tribes_jax.jobs.train.display import Display
from tribes_jax.methods import method_of
from tribes_jax.methods.interface import Trainer, Training
from tribes_jax.methods.memory import naming_memory_settings
from tribes_jax.runs.checkpoints import Arrays, arrays_to_state
from tribes_jax.runs.folder import WARM_START, Run, open_run
from tribes_jax.runs.provenance import base_facts, code_digests, later_starts, new_provenance, with_resume
from tribes_jax.runs.writer import RunWriter, fresh_folder

if TYPE_CHECKING:
    from tribes_jax.rl.state import TrainState
    from tribes_jax.runs.warm_start import WarmStart


@dataclass(frozen=True)
class TrainOptions:
    """The options of one `tribes train` command that are not stored with the run."""

    out: Path | None = None
    resume: str | None = None  # RUN or FOLDER@N
    warm_start: str | None = None  # RUN, an export or a PEFT folder
    devices: int | None = None
    deterministic: bool = False
    profile: bool = False
    cluster: Cluster | None = None
    command: str = "tribes train"  # how to start training, for the hint on how to resume
    own_process: bool = True  # a pause ends the process; a caller from Python keeps its signals
    config: str | None = None  # the preset or file that was named, for the first line printed

    def __post_init__(self) -> None:
        if self.resume is not None and self.warm_start is not None:
            raise InputError("Give --resume to continue a run or --warm-start to take its weights, not both.")


def starting_config(resumed: str | None, warm_start: str | None, config: str | None) -> Config | None:
    """The settings that `--config` and the flags override: the resumed run's, or the warm start's."""
    if resumed is not None:
        return run_config(open_run(resumed), resumed=True)
    if warm_start is not None:
        from tribes_jax.config.warm_start import inherited_settings

        if inherited := inherited_settings(warm_start, whole=config is None):
            return stored_config(inherited, warm_start)
    return None


class Setup:
    """Call `connect`, `claim`, `load` and `begin` in turn. Only the last changes a run."""

    def __init__(self, config: Config, options: TrainOptions, display: Display) -> None:
        self.config = self._stored = config
        self.writer: RunWriter | None = None  # on the leader
        self._options, self._display = options, display
        self._source = None if options.resume is None else open_run(options.resume)
        self._out = options.out or (self._source.folder if self._source else None)
        self._in_place = False
        self._warm: WarmStart | None = None
        if self._source and self._out:
            self._in_place = self._source.folder.resolve() == self._out.resolve()
            self._stored = run_config(self._source, resumed=True)
            resume.check_checkpoints(self._source)
            resume.check_settings(self._source, self._stored, config, fork=not self._in_place)

    def summary(self) -> str:
        """What is about to be trained, and where its settings came from."""
        options = self._options
        named = options.config and describe_source(options.config)
        run = options.resume or options.warm_start
        stored = run and f"{'resumed' if options.resume else 'warm start'} from {run}"
        env = self.config.env
        default = (
            f"the defaults of {env.name}" if env.world_spec.defaults else describe_source(DEFAULT_PRESET)
        )
        origin = ", ".join(filter(None, (named, stored))) or default
        return f"Config: {origin}; {method_of(self.config).describe(self.config)}"

    def connect(self) -> Devices:
        """A resumed run stays deterministic if it was, and on a CPU simulates as many devices as it did."""
        options, last = self._options, {}
        if self._source:
            provenance = self._source.provenance()
            last = [provenance, *provenance["resumes"]][-1]["devices"]
        self._devices = start_devices(
            options.devices,
            deterministic=options.deterministic or last.get("deterministic", False),
            cluster=options.cluster,
            cpu_default=None if options.cluster else self._cpu_devices(last),
            mesh=self.config.mesh,
        )
        return self._devices

    def _cpu_devices(self, last: dict[str, Any]) -> int | None:
        config = self.config
        if not last:  # JAX fixes its devices once, and a caller from Python may have other plans for them
            return quickest_cpu_devices(config) if self._options.own_process else None
        if last["processes"] > 1 or not last["simulated"]:
            return None
        if config.rollout.worlds == self._stored.rollout.worlds:
            return last["count"]
        return math.gcd(last["count"], config.rollout.worlds * config.mesh.model)

    def claim(self, hosts: Hosts) -> Path:
        """Lock the folder. The leader's choice of folder and checkpoint holds for all processes."""
        settings = hosts.gather("settings", self.config.flat())
        if any(other != settings[0] for other in settings):
            raise InputError("The processes were given different settings. Start them with the same flags.")

        def claim() -> tuple[str, int | None]:
            self.writer = RunWriter(self._out or fresh_folder(Path("runs")), new=not self._in_place)
            self.writer.prove_room()
            # Looked up again, since another trainer may have saved until the lock was ours.
            resumed = self._options.resume
            return str(self.writer.folder), None if resumed is None else open_run(resumed).update

        folder, update = hosts.decide("folder", claim)
        self._source = self._source and Run(self._source.folder, update)
        return Path(folder)

    def load(self, hosts: Hosts, folder: Path) -> tuple[Training, Trainer, "TrainState"]:
        """Check all that can be checked before the base's weights are read, then read them."""
        from tribes_jax.methods.base_model import check_definition, describe_base

        source = self._source
        arrays = source.arrays() if source and source.update is not None else None
        if source:
            self.config = resume.fit_mesh(self._stored, self.config, self._devices.count)

        with self.config.env.counting_calls(folder):
            training: Training = method_of(self.config).prepare(self.config, self._display.warn)
        config = self.config = training.config
        if earlier := self._options.resume or self._options.warm_start:
            training.check_held_out(earlier)
        for warning in config.without_effect():
            self._display.warn(warning)
        world, base = training.world, training.base
        self._display.spec = world.spec  # a user's world may state its scores only once it is built
        self._world = {"name": world.name, "version": world.version}
        self._seats = dict(getattr(world, "team_of_seat", {}))
        self._display.seats = list(self._seats) if getattr(world, "competitive", False) else []
        self._base: Any = base_facts(base, hosts.decide("digest", base.digest)) if base else None
        if source:
            resume.check_provenance(source, self._base, self._world)
            resume.check_teams(source, self._seats)
        if source and base:
            check_definition(source.provenance()["base"], base, config.agent.traits, str(source))
        self._digests = training.digests() | code_digests(*code_names(config.flat()))
        if self._options.warm_start is not None:
            from tribes_jax.runs.warm_start import differences, read_warm_start

            if base is None:
                raise InputError("--warm-start takes adapters, and these learners have none. Use --resume.")
            assert self._base
            wanted = (base.shape, world.teams, config.lora, config.seed, self._base["weight_digest"])
            head = config.agent.traits.has_head
            self._warm = read_warm_start(
                self._options.warm_start, *wanted, head=head, team_of_seat=self._seats
            )
            self._warm.record["notes"] += differences(self._warm, base, config.agent.traits)

        if base is not None:
            self._display.say(describe_base(base, config.model.dtype))
        with naming_memory_settings("loading", config):
            trainer = training.load()
            state = self._first_state(trainer.init(config.seed), arrays)
            if arrays is None:
                state = training.first_state(state, warm=self._warm is not None)
        self._mesh = dict(trainer.mesh.shape)
        self._display.say(
            f"World: {world.name}, {training.size}, "
            f"on a {self._mesh['data']} × {self._mesh['model']} mesh (data × model)"
        )
        return training, trainer, state

    def begin(self, arrays: Arrays) -> dict[str, Any]:
        """On the leader: write the run's files for the state `arrays`, and return its provenance."""
        assert self.writer
        writer, source, say = self.writer, self._source, self._display.say
        writer.prove_room(arrays)
        update, changed = int(arrays["update"]), resume.changes(self._stored, self.config)
        devices = {**dataclasses.asdict(self._devices), "mesh": self._mesh}
        if source:
            say(f"{'Resuming' if self._in_place else 'Forking'} {source.folder} at update {update}")
            for name, (old, new) in changed.items():
                say(f"  changed: {flag(name)} {show(old)} -> {show(new)}")
            earlier = source.provenance().get("digests", {})
            edited = [name for name, digest in self._digests.items() if earlier.get(name, digest) != digest]
            for name in edited:
                say(f"  changed: the contents of {name}")
            logged = source.config().get("log", {}).get("wandb")
            if logged and not self._stored.log.wandb and not self.config.log.wandb:
                say("  You did not begin this run here, so it logs to W&B only with --log.wandb.")
        if source and self._in_place:
            provenance = with_resume(source.provenance(), update, changed, edited, devices)
            if aside := writer.rewind(update):
                say(f"What came after update {update} was moved to {aside}")
        else:
            provenance = new_provenance(self._base, self._world, devices)
        if source and not self._in_place:
            writer.copy_history(source, arrays)
            provenance["forked_from"] = {
                "run": str(source.folder.resolve()),
                "update": update,
                "changed": changed,
                "edited": edited,
                "earlier": later_starts(source.provenance()),
            }
        if self._warm:
            say(f"Warm start from {self._options.warm_start}: weights kept, optimizer and counters reset")
            for note in self._warm.record["notes"]:
                self._display.warn(note)
            writer.save_first(0, arrays)
            write_json(writer.folder / WARM_START, self._warm.record)
        provenance |= {"digests": self._digests}
        if self._seats.keys() - {POLICY} or self._seats.get(POLICY, POLICY) != POLICY:
            provenance["seats"] = self._seats
        if self._base:  # a run of version 1 gets these at its first resume
            provenance["base"] = {"definition": self._base["definition"]} | provenance["base"]
        self.config.keep_files(writer.folder)
        writer.begin(self.config.to_json(), provenance)
        return provenance

    def _first_state(self, fresh: "TrainState", arrays: Arrays | None) -> "TrainState":
        if self._warm:
            return fresh._replace(banks=arrays_to_state(self._warm.banks, fresh.banks))
        if arrays is None:
            return fresh
        template = fresh._replace(reference=fresh.banks) if "reference" in arrays else fresh
        try:
            state = arrays_to_state(arrays, template)
        except ValueError as misfit:
            raise InputError(
                f"The checkpoint of {self._source} does not fit these settings: {misfit}. "
                "Resume with the settings that it was trained with."
            ) from None
        return state if self.config.seed == self._stored.seed else state._replace(key=fresh.key)
