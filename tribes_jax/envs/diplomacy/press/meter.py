"""What an endpoint has been asked and has cost, against the run's caps."""

import json
import math
from collections import Counter
from pathlib import Path

from tribes_jax.envs.diplomacy.settings import DiplomacySettings
from tribes_jax.errors import InputError
from tribes_jax.files import write_json

FORMAT_VERSION = 1
DOLLARS = ("cost", "estimated_cost")
COUNTS = (
    *("calls", "retries", "failures", "empty_replies", "prompt_tokens", "reply_tokens"),
    *("priced_calls", "unpriced_calls", *DOLLARS),
)


class Meter:
    def __init__(self, settings: DiplomacySettings) -> None:
        self.settings = settings
        self.totals = dict.fromkeys(COUNTS, 0.0)
        self.models: Counter[str] = Counter()  # replies, by the model that the server says wrote them
        self._reported = dict(self.totals)
        self._file: Path | None = None

    def charge(self, cost: float | None) -> None:
        """None is a call that may be billed, at an unknown price. A cap must not take it for free."""
        totals = self.totals
        if cost is not None:
            totals["priced_calls"] += 1
            totals["cost"] += cost
            return
        totals["unpriced_calls"] += 1
        if self.settings.endpoint_max_spend is not None:
            totals["estimated_cost"] += totals["cost"] / max(totals["priced_calls"], 1)

    def cap_reached(self) -> str | None:
        settings, calls, estimate = self.settings, self.totals["calls"], self.totals["estimated_cost"]
        cost = self.totals["cost"] + estimate
        if calls >= settings.endpoint_max_calls:
            cap = settings.flag("endpoint_max_calls")
            return f"The endpoint has had {calls:,.0f} calls, which reaches {cap}. Raise it to go on."
        if settings.endpoint_max_spend is not None and cost >= settings.endpoint_max_spend:
            cap = settings.flag("endpoint_max_spend")
            part = f" (${estimate:,.4f} of it estimated, for calls with no price)" if estimate else ""
            return f"The endpoint has cost ${cost:,.4f}{part}, which reaches {cap}. Raise it to go on."
        return None

    def since_last(self) -> dict[str, float]:
        counts = {f"endpoint_{name}": self.totals[name] - self._reported[name] for name in COUNTS}
        self._reported = dict(self.totals)
        return counts

    def keep_in(self, file: Path) -> None:
        """Add what `file` holds of the run's earlier jobs, and keep it up to date from now on."""
        if file != self._file and file.exists():
            totals, models = _read(file)
            self.models.update(models)
            for name in COUNTS:
                self.totals[name] += totals[name]
                self._reported[name] += totals[name]
        self._file = file
        self.save()

    def save(self) -> None:
        if self._file is None:
            return
        totals = {
            name: round(value, 9) if name in DOLLARS else int(value) for name, value in self.totals.items()
        }
        write_json(self._file, {"format_version": FORMAT_VERSION, **totals, "models": self.models})


def _read(file: Path) -> tuple[dict[str, float], dict[str, int]]:
    try:
        stored = json.loads(file.read_bytes())
        newer = stored["format_version"] > FORMAT_VERSION
        if not newer:
            totals = {name: float(stored[name]) for name in COUNTS}
            if not all(0 <= value < math.inf for value in totals.values()):
                raise ValueError
            return totals, {name: int(count) for name, count in stored["models"].items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError, OverflowError):
        raise InputError(
            f"{file} is damaged. Correct it, or delete it to count the endpoint's use from zero."
        ) from None
    raise InputError(f"{file} has a newer format than this tribes-jax reads. Upgrade tribes-jax.")
