"""From a configuration to a trainer, and to a training run of the `choose` agent."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
from jax.sharding import Mesh

from tribes_jax.agents.choose.agent import LONGEST_TILE, ChooseAgent
from tribes_jax.agents.choose.prompts import build_prompt
from tribes_jax.analysis.evaluate import Evaluator, ModelPlayer, Player
from tribes_jax.analysis.scores import episode_count
from tribes_jax.config import reads
from tribes_jax.config.schema import Config
from tribes_jax.errors import InputError
from tribes_jax.methods import plan
from tribes_jax.methods.base_model import WIDE_BASE, load_model, pin_base
from tribes_jax.methods.interface import Training
from tribes_jax.methods.seats import check_league, evaluation_opponent, player_name
from tribes_jax.rl.choose.trainer import Trainer
from tribes_jax.rl.mesh import DATA_AXIS, make_mesh
from tribes_jax.rl.policy_loss import PolicyLoss
from tribes_jax.rl.settings import CriticSettings
from tribes_jax.rl.state import TrainState
from tribes_models.base import Base
from tribes_models.decoder import LanguageModel
from tribes_models.hub import EMBEDDED_NAME
from tribes_models.targets import targeted

MOST_DECISIONS = 2**31 - 1  # a rollout's decisions are numbered in int32

_CREDIT_FOR_SPEECH = f"--critic.speech-scale {CriticSettings.speech_scale}"


def resolve(config: Config) -> tuple[Config, Base]:
    """Check what needs the devices or the base, and pin the base and the dtype. Loads no weights."""
    check_rollout(config, make_mesh(config.mesh))
    return resolve_base(config)


def resolve_base(config: Config) -> tuple[Config, Base]:
    config, base = pin_base(config)
    targeted(base.shape, config.lora.targets)
    build_agent(config, base)
    return replace(config, agent=replace(config.agent, punctuation=punctuates(config, base))), base


def check_rollout(config: Config, mesh: Any) -> None:
    worlds, devices = config.rollout.worlds, mesh.shape[DATA_AXIS]
    if worlds % devices:
        raise InputError(
            f"--rollout.worlds ({worlds}) must be a multiple of the {devices} data-parallel devices. "
            "Change it, or --devices, or --mesh.model."
        )
    world = config.env.world()
    decisions = worlds * len(world.teams) * world.team_size * world.ticks
    if decisions > MOST_DECISIONS:
        raise InputError(
            f"An update would hold {decisions:,} decisions, and the limit is {MOST_DECISIONS:,}. "
            "Lower --rollout.worlds, or the world's units or ticks."
        )


def build_agent(config: Config, base: Base) -> ChooseAgent:
    world = config.env.world()
    punctuated = punctuates(config, base)
    wording = world.punctuated_wording() if punctuated else world.wording()
    prompt = build_prompt(config.agent.layout, wording, base.tokenizer())
    tokens = [*prompt.prefix, *(token for slot in prompt.rows.slots for phrase in slot for token in phrase)]
    if max(tokens) >= base.shape.vocabulary:
        raise InputError(
            f"The tokenizer of {base.name} gives the id {max(tokens)}, but the model has only "
            f"{base.shape.vocabulary} tokens. Its tokenizer.json belongs to another model."
        )
    length = len(prompt.prefix) + prompt.rows.longest_row
    if length > base.shape.context:
        raise InputError(
            f"A prompt can take {length} tokens, but {base.name} has a context of {base.shape.context}. "
            "Use another base, or settings that give the world shorter prompts."
        )
    own = config.agent
    agent = ChooseAgent(prompt, config.lora, own.temperature, own.row_lengths, remat=config.optim.remat)
    fits = agent.longest_tree <= LONGEST_TILE
    if own.packed and not fits:
        raise InputError(
            f"A decision can take {agent.longest_tree} tokens, and --agent.packed has room for "
            f"{LONGEST_TILE}. Leave that setting out."
        )
    by_default = fits and base.shape.hidden >= WIDE_BASE
    return replace(agent, packed=by_default if own.packed is None else own.packed)


def punctuates(config: Config, base: Base) -> bool:
    """By default only for a pretrained base: the embedded one has a token for each unpunctuated phrase."""
    asked = config.agent.punctuation
    return base.name != EMBEDDED_NAME if asked is None else asked


def build_trainer(config: Config, base: Base, mesh: Mesh | None = None) -> Trainer:
    """`config` and `base` are what `resolve` returned."""
    mesh = make_mesh(config.mesh) if mesh is None else mesh
    return trainer_on(config, build_agent(config, base), load_model(config, base, mesh), mesh)


def trainer_on(config: Config, agent: ChooseAgent, model: LanguageModel, mesh: Any) -> Trainer:
    """With an abstract model or mesh, its programs can be lowered but not run."""
    settings = config.rollout, config.loss, config.resolved_optim, config.critic, config.schedule
    return Trainer(config.env.world(), agent, model, mesh, *settings, config.league)


def checked_loss(config: Config) -> Config:
    """With the teacher's exact name."""
    if PolicyLoss(config.loss, "choose").name == "echo":
        raise InputError("--loss.objective echo predicts a world's replies, so it needs --agent.kind write.")
    _check_signalling(config)
    if not config.schedule.imitate_updates and config.loss.objective != "imitation":
        return config
    players, teacher = config.env.world().players, config.loss.teacher
    if not teacher:
        cure = f"Give --loss.teacher, one of: {', '.join(players)}" if players else "This world has none"
        raise InputError(f"Imitation needs a scripted player as its teacher. {cure}.")
    if config.schedule.imitation_noise and "random" not in players:
        raise InputError("--schedule.imitation-noise needs a scripted player named random. Leave it out.")
    return replace(config, loss=replace(config.loss, teacher=player_name(teacher, players, "--loss.teacher")))


def _check_signalling(config: Config) -> None:
    if not reads.used(config.flat()).get("loss.signalling"):
        return
    privileged = config.env.world().privileged_state()
    if not privileged.spoken:
        raise InputError("This world has no speech for a signalling reward. Give --loss.signalling 0.")
    if not privileged.secrets:
        cure = f"Give --loss.signalling 0 {_CREDIT_FOR_SPEECH}."
        raise InputError(f"This world has no secret for a signalling reward. {cure}")


def warn_of_untrained_speech(config: Config, warn: Callable[[str], None]) -> None:
    used = reads.used(config.flat())
    unpaid = used.get("loss.signalling") == 0 and not config.critic.speech_scale
    if unpaid and config.env.world().privileged_state().spoken:
        warn(f"With no signalling reward, speech is not trained. Give {_CREDIT_FOR_SPEECH}.")


def scripted_opponent(config: Config, world: Any) -> str | None:
    opponent = evaluation_opponent(config, world, next(iter(world.players), None))
    return opponent and player_name(opponent, world.players, "--eval.opponent")


class ChooseTraining(Training):
    base: Base

    def __init__(self, config: Config, warn: Callable[[str], None]) -> None:
        config = checked_loss(config)
        self.world = config.env.world()
        check_league(config, len(self.world.teams))
        self._opponent = scripted_opponent(config, self.world)
        warn_of_untrained_speech(config, warn)
        plan.check_memory(config, warn)
        self.config, self.base = resolve(config)
        self.size = f"{config.rollout.worlds} episodes in each update"
        self.evaluates = config.eval_episodes > 0
        self._episodes = episode_count(self.world, config.eval_episodes, config.eval.rollouts_per_task)

    def load(self) -> Trainer:
        self._trainer = build_trainer(self.config, self.base)
        return self._trainer

    def first_state(self, state: TrainState, *, warm: bool) -> TrainState:
        state = super().first_state(state, warm=warm)
        return state if state.whitening is None else self._trainer.with_whitening(state, self.config.seed)

    def check_compiled(self) -> None:
        plan.check_compiled([self._trainer.collect, self._trainer.learn])

    def compile_evaluation(self, state: TrainState) -> None:
        trainer, shapes = self._trainer, jax.eval_shape(lambda: state.banks)
        self._player = ModelPlayer(trainer.agent, trainer.model, shapes, self.config.rollout.max_in_flight)
        players: dict[str, Player] = {"": self._player}
        players |= {self._opponent: self._opponent} if self._opponent else {}
        self._evaluator = Evaluator(trainer.world, players, trainer.mesh, self._episodes)
        self._evaluator.compile(self._seats(state))

    def evaluate(self, state: TrainState) -> dict[str, Any]:
        return self._evaluator.evaluate(self._seats(state), opponent=self._opponent)

    def _seats(self, state: TrainState) -> list[ModelPlayer]:
        return [self._player._replace(banks=state.banks)] * len(self.world.teams)
