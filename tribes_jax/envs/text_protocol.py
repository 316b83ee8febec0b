"""The environment interface of the `write` agent. All of it runs on the host, between turns."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from tribes_jax.envs.spec import EnvSpec

LEARNER = 0  # the speaker of a world that has only one
POLICY = "policy"  # the team's name, where only one adapter is trained
PLAIN_NAME = r"[a-z][a-z0-9_]{0,63}"  # of a team or a score: it becomes a folder, a flag's value or a column
UNSCORED = "unscored"  # the `stop` of an episode that no reward applies to; its `error` says so
RAW = "raw"  # the role of a prompt that the model continues as it is, with no chat template


class Message(NamedTuple):
    role: str  # "system", "user", "assistant", "tool" or RAW
    content: str


class ToolCall(NamedTuple):
    name: str
    arguments: Mapping[str, Any]
    error: str | None = None  # why the call cannot be read, in words for the model


class ToolResult(str):
    """The content of a message with the role "tool". Some chat templates show the tool's name."""

    name: str

    def __new__(cls, text: str, name: str = "") -> "ToolResult":
        result = super().__new__(cls, text)
        result.name = name
        return result


class TaggedText(str):
    """A world's own text, in which tags such as <tool_call> are encoded as the base's special tokens.

    Only for text that no player and no user can influence. Any other message is encoded as plain text.
    What is appended with `+` is encoded as plain text, and every other operation gives a plain `str`.
    """

    appended = 0  # characters at the end

    def __add__(self, more: str) -> "TaggedText":
        joined = TaggedText(super().__add__(more))
        joined.appended = self.appended + len(more)
        return joined


def tagged_length(text: str) -> int:
    """How many of its first characters may hold special tokens."""
    return len(text) - text.appended if isinstance(text, TaggedText) else 0


class Task(NamedTuple):
    """The episodes of a group share a task, and with it their initial state and random draws."""

    name: str
    data: Mapping[str, Any]  # plain JSON: all that the world needs to set the task up
    seeds: tuple[int, ...] = ()  # for a scripted player, when the same task is played many times


class TurnRequest(NamedTuple):
    """A speaker's turn to write."""

    speaker: int
    messages: tuple[Message, ...]  # added to that speaker's chat first
    menu: tuple[str, ...] = ()  # the legal replies, where a world can list them
    fresh: bool = False  # first reset the chat to the shared prefix; only for `opponent_adapters`


class Reply(NamedTuple):
    speaker: int
    text: str
    cut: bool = False  # it was truncated at the token limit, and must not count as a finished reply
    calls: tuple[ToolCall, ...] = ()  # only in a world with `tools`
    beside_calls: str = ""  # with calls: the rest of the text


def without_thought(reply: str) -> str:
    """The reply after any <think> block. An unclosed block leaves nothing."""
    return reply.rpartition("</think>")[2].partition("<think>")[0].strip()


class Outcome(NamedTuple):
    rewards: Mapping[str, float]  # the parts of one speaker's return, which is their sum
    metrics: Mapping[str, float]  # the same names for every episode of a world
    stop: str  # "game_done", "max_turns", "max_total_tokens", "error" or UNSCORED
    error: str | None = None  # the world itself failed: the episode is counted, dropped and played again
    completion: Any = None  # what `TextWorld.score` needs of the episode
    extra: Mapping[str, Any] = {}  # plain JSON, which is stored with the trajectory
    # The return so far at each of the speaker's replies. Without it, all reward follows the last one.
    earned: Sequence[float] = ()


class Player(NamedTuple):
    """Who writes for a speaker."""

    kind: str  # "team" (in training), "snapshot" (of the league), "adapter", "base", "script" or "endpoint"
    source: str = ""  # an adapter's folder, a scripted player's name or an endpoint's model
    team: str = ""  # whose adapter it is, for the first three kinds

    @property
    def uses_base(self) -> bool:
        return self.kind not in ("script", "endpoint")

    @property
    def learns(self) -> bool:
        return self.kind == "team"


Lineup = tuple[Player, ...]  # by speaker


class Progress(NamedTuple):
    """How far training has come."""

    update: int = 0  # finished ones
    updates: int = 0
    tasks: int = 0  # training tasks drawn


class Episode(Protocol):
    task: Task
    state: Any  # what a viewer draws
    requests: Sequence[TurnRequest]  # at most one for each speaker; empty once the episode is over

    def scripted_reply(self, player: str, speaker: int = LEARNER) -> str:
        """What one of the world's `players` would write for that speaker's request."""

    def overflow(self, speaker: int) -> None:
        """That speaker's context is full. It gets no more turns, and must not be rewarded for that."""

    def outcome(self, speaker: int = LEARNER) -> Outcome: ...


class TextWorld(ABC):
    name: str
    spec: EnvSpec
    version: int
    speakers: tuple[str, ...] = (POLICY,)  # the seats that `--teams.seats` fills, each with a chat of its own
    lineup: Lineup = (Player("team", team=POLICY),)  # who has them in training; set from those settings
    competitive: bool = False  # playing each other does not show how good its speakers are
    endpoint: Any = None  # the `envs.text.endpoint.Endpoint`, once a seat needs one
    scores: tuple[str, ...]  # what an evaluation reports, headline first: "reward" or names of metrics
    measures: tuple[str, ...] = ()  # more metrics, which `tribes eval` prints below the scores
    players: tuple[str, ...]  # scripted players, the best first
    shared_prefix: tuple[Message, ...]  # every chat starts with these, so they are computed once
    prompt_role: str = "user"  # or RAW: what a prompt that is a plain string is sent as
    tools: tuple[Mapping[str, Any], ...] = ()  # JSON schemas, as transformers' chat templates take them
    # More speakers, which the world seats itself: the base under a frozen adapter, or "" for none.
    opponent_adapters: tuple[str, ...] = ()
    opponent_seats: tuple[str, ...] = ()  # their names, which tell which of a run's adapters is meant
    benchmark_tasks: int | None = None  # how many held-out tasks there are, if they are a fixed set
    ranks_cuts_last: bool = False  # it does not penalise truncated episodes, so the trainer must
    # `start` and `advance` may be slow, and may run at once for different episodes, each in a thread.
    concurrent: bool = False
    progress: Progress = Progress()  # set by the trainer

    @property
    def team_of_seat(self) -> dict[str, str]:
        """For the trained speakers."""
        return {name: own.team for name, own in zip(self.speakers, self.lineup, strict=True) if own.learns}

    @property
    def teams(self) -> tuple[str, ...]:
        """Each trains an adapter."""
        return tuple(dict.fromkeys(self.team_of_seat.values()))

    @abstractmethod
    def training_task(self, seed: int, position: int) -> Task:
        """A pure function, so that a run's position in its data is one number."""

    @abstractmethod
    def held_out_task(self, seed: int, number: int) -> Task:
        """Never a training task. With a fixed set, `number` is below `benchmark_tasks`."""

    @abstractmethod
    def start(self, tasks: Sequence[Task]) -> list[Episode]: ...

    @abstractmethod
    def advance(self, episodes: Sequence[Episode], replies: Sequence[Sequence[Reply]]) -> None:
        """Answer all the requests of each episode. The batch may have any size, without recompiling."""

    def score(
        self, tasks: Sequence[Task], outcomes: Sequence[Outcome], completion_ids: Sequence[Sequence[int]]
    ) -> Sequence[Outcome]:
        """The final outcomes of a whole batch, if rewards are computed by the batch. An error is final."""
        return outcomes

    def check(self) -> list[str]:
        """Before training: read and validate what the world reads on first use. Returns warnings."""
        return []

    def describe(self) -> str:
        """What it trains and evaluates on, if its name does not tell."""
        return ""

    def longest_prompts(self) -> Iterable[tuple[str, Sequence[Message]]]:
        """Prompts that must leave room for a whole reply, each after the words that name it."""
        return ()

    def held_out_prompt_keys(self) -> Sequence[int]:
        """The hashes of `envs.dataset.rows`, of prompts that supervised warm-up must leave out."""
        return ()

    def leave_out_trained(self, earlier: Mapping[str, Any]) -> str | None:
        """Drop the held-out tasks that a run with this `env` section trained on. Says so, if any were."""
        return None

    def kind_of(self, task: Task) -> str:
        """What an evaluation lists the task under. Generated tasks are each played once, so by level."""
        return task.name if self.benchmark_tasks else str(task.data.get("level", self.name))

    def usage(self) -> Mapping[str, float]:
        """Counts since the last call that belong to no one episode, such as calls to an endpoint."""
        return self.endpoint.meter.since_last() if self.endpoint else {}

    def prompts(self, tasks: Sequence[Task]) -> Any:
        """JSON that identifies what is played, if the tasks do not. A paired test compares it."""
        return None
