"""What every layer's settings dataclass is made of: a default, help text and a range."""

import dataclasses
from typing import Any, ClassVar

from tribes_jax import kept_files
from tribes_jax.errors import InputError

MAX_UPDATES = 10_000_000
TRUTH = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


def setting(
    default: Any,
    help: str,
    *,
    low: float | None = None,
    high: float | None = None,
    choices: tuple[str, ...] | None = None,
) -> Any:
    """A dataclass field. The limits are inclusive, and hold for each item of a tuple."""
    return dataclasses.field(
        default=default, metadata={"help": help, "low": low, "high": high, "choices": choices}
    )


@dataclasses.dataclass(frozen=True)
class Settings:
    """A section of the configuration. It cannot be built with a value out of range."""

    section: ClassVar[str] = ""
    # Settings that name the user's data. NAME_sha256 gets its digest. A run keeps a copy, an export never.
    data_settings: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.metadata and value is not None:
                for item in value if isinstance(value, tuple) else (value,):
                    self._check_range(field, item)

    @classmethod
    def flag(cls, name: str) -> str:
        """The command-line spelling of one of this section's settings."""
        return "--" + ".".join(filter(None, (cls.section, name))).replace("_", "-")

    def data_of(self, name: str) -> str:
        """The path of the file that one of `data_settings` names, in the version that the run recorded."""
        return kept_files.find(getattr(self, name), getattr(self, f"{name}_sha256"), self.flag(name))

    def _check_range(self, field: dataclasses.Field, value: Any) -> None:
        low, high, choices = (field.metadata[key] for key in ("low", "high", "choices"))
        if choices is not None and value not in choices:
            raise InputError(f"{self.flag(field.name)} is {value!r}; choose from {', '.join(choices)}.")
        if low is not None and not low <= value <= high:
            raise InputError(f"{self.flag(field.name)} is {value}; it must be from {low} to {high}.")
