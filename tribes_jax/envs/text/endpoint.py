"""A client for OpenAI-compatible APIs, with bounded concurrency, timeouts, retries and spending caps."""

import asyncio
import concurrent.futures
import contextlib
import os
import random
import threading
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from tribes_jax.envs.text import completions
from tribes_jax.envs.text.completions import Completion, Failure, may_be_billed, read_bill
from tribes_jax.envs.text.endpoint_settings import EndpointSettings, tell_once
from tribes_jax.envs.text.meter import Meter
from tribes_jax.errors import InputError, RunError
from tribes_jax.extras import require

FIRST_WAIT = 1.0  # seconds before the first retry, doubled for each further one
LONGEST_WAIT = 60.0
MAX_DEAD_BATCHES = 5

Request = dict[str, Any]  # model, messages and perhaps tools

_OPENAI = "api.openai.com"
_KEY_VARIABLES = {_OPENAI: "OPENAI_API_KEY", "openrouter.ai": "OPENROUTER_API_KEY"}


class Host(NamedTuple):
    key_variable: str | None  # None: no key is sent
    length_field: str
    is_openai: bool


def host_of(url: str, key_variable: str | None = None) -> Host:
    """By default a key is sent only to the host that issued it, and only over HTTPS."""
    parts = urlsplit(url)
    name = parts.hostname or ""
    usual = _KEY_VARIABLES.get(name) if parts.scheme == "https" else None
    # OpenAI's reasoning models reject `max_tokens`, which is the only name that some servers accept.
    length = "max_completion_tokens" if name == _OPENAI else "max_tokens"
    return Host(key_variable or usual, length, name == _OPENAI)


class Endpoint:
    def __init__(self, settings: EndpointSettings) -> None:
        self.url = settings.trusted_url().rstrip("/").removesuffix("/chat/completions")
        require("openai", "openai", purpose="An endpoint opponent")
        import openai

        self.settings, self.meter = settings, Meter(settings)
        host = host_of(self.url, settings.endpoint_key_variable)
        if host.is_openai and settings.endpoint_max_spend is None:
            raise InputError(
                f"OpenAI's calls cost money, and its replies do not say how much. Give "
                f"{settings.flag('endpoint_prices')} and {settings.flag('endpoint_max_spend')}."
            )
        self._variable, self._length = host.key_variable, host.length_field
        self._key = os.environ.get(self._variable, "").strip() if self._variable else ""
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{self._variable} holds characters that cannot be in an API key. Set it again.")
        if settings.endpoint_key_variable and not self._key:
            raise InputError(f"The environment variable {self._variable} is not set. Put the key in it.")
        self._openai = openai
        key = self._key or "none"  # local servers need no key, but the client insists on one
        headers: dict[str, Any] = {} if host.is_openai else dict.fromkeys(_account_headers(), openai.Omit())
        self._client = openai.AsyncOpenAI(
            base_url=self.url,
            api_key=key,
            default_headers=headers | {"Authorization": f"Bearer {key}"},
            max_retries=0,
            timeout=settings.endpoint_deadline,
            http_client=openai.DefaultAsyncHttpxClient(follow_redirects=False),
        )
        self._slots = asyncio.Semaphore(settings.endpoint_concurrency)
        self._answered = asyncio.Event()
        self._in_flight = 0
        self._stop: str | None = None
        self._dead_batches = self._live_batches = 0
        self._batches: set[concurrent.futures.Future] = set()  # in flight
        self._unpriced = False
        # A private event loop keeps connections open between batches, and works inside a notebook's loop.
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=_serve, args=(self._loop, self._client), daemon=True).start()
        self.close = weakref.finalize(self, self._loop.call_soon_threadsafe, self._loop.stop)

    def trial(self, request: Request) -> None:
        """One realistic call, so that a wrong setting fails before the base model is loaded."""
        flag = self.settings.flag
        [reply] = self._run([request])
        if isinstance(reply, Failure):
            tools = f" If it has no function calling, give {flag('endpoint_native_tools')} false."
            raise InputError(
                f"The trial call to {request['model']} at {self.url} failed ({reply}). Check "
                f"{flag('endpoint_url')}, {flag('endpoint_model')} and {self._about_key()}."
                + (tools if "tools" in request and reply.verdict == "drop" else "")
            )
        if reply is None:
            raise InputError(self._stop)
        if self._unpriced and self.settings.endpoint_max_spend is not None:
            raise InputError(
                f"{self.url} reports no cost, so {flag('endpoint_max_spend')} could not be enforced. Give "
                f"{flag('endpoint_prices')} if it reports tokens, or rely on {flag('endpoint_max_calls')}."
            )
        # A retired model's name may redirect to a more expensive model.
        model = self._printable(reply.model)
        answer = f"The trial call to {request['model']} at {self.url} was answered by {model}"
        if self.settings.endpoint_max_spend is None and self.meter.max_price:
            raise InputError(
                f"{answer}, and a call costs about ${self.meter.max_price:.2g}. "
                f"Give {flag('endpoint_max_spend')}: the job's budget in dollars."
            )
        tell_once(f"{answer}.")

    def ask(self, requests: Sequence[Request]) -> list[Completion | Failure]:
        """A completion or a failure for each request. Raises `RunError` if the run must stop.

        Several threads may ask at once. Batches that fail side by side count as one round.
        """
        rounds, live = self._dead_batches, self._live_batches
        replies = self._run(requests)
        if not (replies and all(isinstance(reply, Failure) for reply in replies)):
            self._dead_batches, self._live_batches = 0, self._live_batches + 1
        elif live == self._live_batches:
            self._dead_batches = max(self._dead_batches, rounds + 1)
        if self._dead_batches >= MAX_DEAD_BATCHES and self._stop is None:
            self._stop = f"Every call to {self.url} has failed for {MAX_DEAD_BATCHES} rounds ({replies[0]})."
        if self._stop is not None:
            concurrent.futures.wait(list(self._batches))  # other threads' calls are paid for, so count them
            self.meter.save()
            raise RunError(self._stop)
        return [reply for reply in replies if reply is not None]

    def halt(self) -> None:
        """Send nothing more, from any thread."""
        self._stop = self._stop or f"The calls to {self.url} were stopped."
        for batch in list(self._batches):
            batch.cancel()

    def _run(self, requests: Sequence[Request]) -> list[Completion | Failure | None]:
        async def together() -> list[Completion | Failure | None]:
            return await asyncio.gather(*map(self._call_with_retries, requests))

        future = asyncio.run_coroutine_threadsafe(together(), self._loop)
        self._batches.add(future)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C nothing more is sent
            self._batches.discard(future)
            self.meter.save()

    async def _call_with_retries(self, request: Request) -> Completion | Failure | None:
        """None if the run must stop first. In-flight calls still finish, since they are already paid for."""
        totals, attempt = self.meter.totals, 0
        # The semaphore is held during backoff, so a server that asks for a pause gets one.
        async with self._slots:
            while True:
                if not await self._admit(retry=attempt > 0):
                    return None
                self._in_flight += 1
                try:
                    return await self._call(request)
                except Failure as error:
                    failure = Failure(self._printable(str(error)), error.verdict, error.wait)
                finally:
                    self._in_flight -= 1
                    self._answered.set()
                if failure.verdict == "stop":
                    cure = f"Check its credit, and {self._about_key()}."
                    self._stop = f"{self.url} refuses to go on ({failure}). {cure}"
                if failure.verdict != "retry" or attempt == self.settings.endpoint_retries:
                    totals["failures"] += 1
                    return failure
                pause = max(failure.wait or 0, FIRST_WAIT * 2**attempt / 2) * random.uniform(1, 1.5)
                await asyncio.sleep(min(pause, LONGEST_WAIT))
                attempt += 1

    async def _admit(self, retry: bool) -> bool:
        """Count a call if the caps allow. Waits for in-flight calls, which may cost less than estimated."""
        while self._in_flight and not self._stop and self.meter.cap_reached():
            self._answered.clear()
            await self._answered.wait()
        self._stop = self._stop or self.meter.cap_reached()
        if not self._stop:
            try:
                self.meter.send(retry)
            except RunError as error:  # a call that cannot be recorded is not made
                self._stop = str(error)
        return not self._stop

    async def _call(self, request: Request) -> Completion:
        deadline = self.settings.endpoint_deadline
        body = request | {self._length: self.settings.endpoint_max_tokens}
        try:
            # Keep-alive bytes reset the client's read timeout, so the whole call gets a deadline too.
            async with asyncio.timeout(deadline):
                text = await self._client.post("/chat/completions", body=body, cast_to=str)
        except (TimeoutError, self._openai.APITimeoutError):
            raise Failure(f"no whole reply in {deadline:g} seconds", "retry") from None
        except self._openai.APIStatusError as error:
            self._settle_error(error.status_code, error.response.text)
            retry_after = error.response.headers.get("retry-after")
            raise completions.failure(error.status_code, error.body, retry_after) from None
        except self._openai.APIError as error:
            raise Failure(f"no connection: {error.__cause__ or error}", "retry") from None
        reply = completions.decode(self._hide_key(text))
        self._unpriced = not self._charge(reply)
        result = completions.completion(reply)
        self.meter.models[result.model] += 1
        self.meter.totals["empty_replies"] += not (result.text.strip() or result.tool_calls)
        return result

    def _settle_error(self, status: int, body: str) -> None:
        with contextlib.suppress(Failure):
            if self._charge(completions.decode(body)):
                return
        if not may_be_billed(status):
            self.meter.waive()

    def _charge(self, reply: dict[str, Any]) -> bool:
        """Record the response's tokens and cost. Returns whether the cost is known."""
        bill = read_bill(reply, self.settings.endpoint_prices, self.settings.endpoint_max_tokens)
        self.meter.totals["prompt_tokens"] += bill.prompt_tokens
        self.meter.totals["reply_tokens"] += bill.reply_tokens
        if bill.cost is not None:
            self.meter.charge(bill.cost, bill.at_full_length)
        return bill.cost is not None

    def _about_key(self) -> str:
        if self._key:
            return f"the key in {self._variable}"
        variable = self._variable or f"a variable named by {self.settings.flag('endpoint_key_variable')}"
        return f"whether it needs a key in {variable}"

    def _hide_key(self, text: str) -> str:
        # A very short key is a local server's placeholder, and may be an ordinary word.
        return text.replace(self._key, "[key]") if len(self._key) >= 8 else text

    def _printable(self, message: str) -> str:
        return "".join(letter if letter.isprintable() else " " for letter in self._hide_key(message)[:300])


def _account_headers() -> list[str]:
    """Headers that the OpenAI client takes from OPENAI_* variables and would send to any host."""
    lines = os.environ.get("OPENAI_CUSTOM_HEADERS", "").split("\n")
    custom = [line.partition(":")[0].strip() for line in lines if ":" in line]
    return [
        name for name in ("OpenAI-Organization", "OpenAI-Project", *custom) if name.lower() != "authorization"
    ]


def _serve(loop: asyncio.AbstractEventLoop, client: Any) -> None:
    loop.run_forever()
    loop.run_until_complete(client.close())
    loop.close()
