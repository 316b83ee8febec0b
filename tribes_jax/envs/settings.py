"""What the `env` section of every world offers. JAX is imported only when something is built."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from tribes_jax.errors import InputError
from tribes_jax.settings import Settings, setting

if TYPE_CHECKING:
    from tribes_jax.envs.protocol import World
    from tribes_jax.envs.text_protocol import TextWorld


@dataclass(frozen=True)
class WorldSettings(Settings):
    section = "env"
    # The scripted players, for either agent. Such a name is never taken for a folder.
    players: ClassVar[tuple[str, ...]] = ()
    name: str = setting("", "The world.")

    def engine(self) -> Any:
        """The bare rules, which `tribes_jax.make` returns."""
        return self.world()

    def world(self) -> "World":
        """The game as the `choose` agent plays it."""
        raise InputError(f"The world {self.name} cannot be played with --agent.kind choose.")

    def text_world(self) -> "TextWorld":
        """The game as the `write` agent plays it."""
        raise InputError(f"The world {self.name} cannot be played with --agent.kind write.")

    @property
    def outside_service(self) -> str | None:
        """The address that playing this world calls, if any."""
        return None

    def offline(self) -> "WorldSettings":
        """The same game with a scripted player in each seat that an outside service would play."""
        return self
