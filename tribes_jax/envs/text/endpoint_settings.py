"""The settings of a text world that calls an OpenAI-compatible API. This module does not import JAX."""

import contextlib
import functools
import logging
import re
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar
from urllib.parse import urlsplit

from tribes_jax.envs.settings import WorldSettings
from tribes_jax.errors import InputError
from tribes_jax.settings import setting
from tribes_jax.trust import Untrusted

# Settings that limit the calls and do not change the replies, so runs that differ in them are comparable.
ENDPOINT_LIMITS = tuple(
    f"endpoint_{name}"
    for name in ("key_variable", "concurrency", "deadline", "retries", "max_calls", "max_spend", "prices")
)
# Set before a world is built, so that its first trial call already counts against the caps.
USAGE_FILE: ContextVar[Path | None] = ContextVar("usage_file", default=None)


@functools.cache
def tell_once(message: str) -> None:
    """Warn once, though a job may build its world several times. It reaches the terminal and the log."""
    logging.getLogger(__name__).warning(message)


@dataclass(frozen=True)
class EndpointSettings(WorldSettings):
    """A world's settings inherit from this, and the world passes them to `Endpoint`."""

    without_endpoint: ClassVar[str] = ""  # for error messages: the flags that play the world with no API

    endpoint_url: str | None = setting(
        None, "Base URL of an OpenAI-compatible API, the `endpoint` player. Without it nothing is called."
    )
    endpoint_model: str | None = setting(None, "Name of the model to request from the endpoint.")
    endpoint_key_variable: str | None = setting(
        None,
        "Name of the environment variable that holds the API key; by default OPENROUTER_API_KEY for "
        "openrouter.ai, OPENAI_API_KEY for api.openai.com, and no key elsewhere.",
    )
    endpoint_native_tools: bool = setting(
        True, "Use the API's function calling; if false, describe the tools in the prompt."
    )
    endpoint_max_tokens: int = setting(1024, "Maximum tokens in an endpoint's reply.", low=1, high=1_000_000)
    endpoint_concurrency: int = setting(32, "Maximum concurrent API calls.", low=1, high=1000)
    endpoint_deadline: float = setting(120.0, "Timeout of one whole call, in seconds.", low=0.01, high=3600)
    endpoint_retries: int = setting(4, "Retries after a transient failure.", low=0, high=20)
    endpoint_max_calls: int = setting(
        100_000, "The run saves and stops when it has made this many calls.", low=1, high=10**12
    )
    endpoint_max_spend: float | None = setting(
        None, "The run saves and stops at this many dollars. Required for a paid API.", low=0, high=10**9
    )
    endpoint_prices: tuple[float, ...] = setting(
        (), "Dollars per million input, then output tokens, if the API reports no cost.", low=0, high=10**6
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        # Settings are stored with the run, so these messages never repeat what may be a key.
        variable = self.endpoint_key_variable
        if variable is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]{0,63}", variable):
            raise InputError(
                f"{self.flag('endpoint_key_variable')} takes the name of an environment variable, in "
                "capitals, such as OPENROUTER_API_KEY. Put the key itself in that variable."
            )
        if self.endpoint_url is not None and not _plain_url(self.endpoint_url):
            raise InputError(
                f"{self.flag('endpoint_url')} must look like https://HOST/v1, with no password or query. "
                "A key goes in the environment."
            )
        if len(self.endpoint_prices) not in (0, 2):
            raise InputError(f"{self.flag('endpoint_prices')} takes two numbers: input, then output.")

    @property
    def outside_service(self) -> str | None:
        return self.endpoint_url

    def check_seat_for_endpoint(self, flag: str) -> None:
        """`flag` seats the endpoint. Refuse that if the URL would then fill other seats unasked."""

    @contextlib.contextmanager
    def counting_calls(self, folder: Path) -> Iterator[None]:
        token = USAGE_FILE.set(folder / "usage.json")
        try:
            yield
        finally:
            USAGE_FILE.reset(token)

    def trusted_url(self) -> str:
        """The URL to call. A stored config may be a stranger's, so it may choose neither URL nor key."""
        url, variable, flag = self.endpoint_url, self.endpoint_key_variable, self.flag
        instead = self.without_endpoint and f" To play without it, give {self.without_endpoint}."
        if url is None:
            raise InputError(
                f"No endpoint is set. Give {flag('endpoint_url')} and {flag('endpoint_model')}.{instead}"
            )
        if isinstance(url, Untrusted):
            raise InputError(
                f"A stored config would call {url}{f', with the key in {variable}' if variable else ''}. "
                f"To call it, name it with {flag('endpoint_url')}.{instead}"
            )
        if isinstance(variable, Untrusted):
            raise InputError(
                f"A stored config would send the environment variable {variable} to {url}. Name the "
                f"variable that you mean with {flag('endpoint_key_variable')}, or give none."
            )
        return url


def _plain_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return (
            parts.scheme in ("http", "https")
            and bool(parts.hostname)
            and parts.port != 0
            and url.isprintable()
            and not ("@" in parts.netloc or parts.query or parts.fragment or re.search(r"\s", url))
        )
    except ValueError:
        return False
