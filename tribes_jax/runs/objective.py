"""Where a run trains on something other than the world's own objective, in words."""

from collections.abc import Mapping
from typing import Any

_DEPARTURES = {
    "rollout.shared_noise": "Shared noise credits a unit with what the others do at the same time, "
    "so it learns to act less selfishly than its weight w says.",
    "loss.signalling": "Speaking is rewarded for telling the world's secret. Listening is not.",
}


def departures(used: Mapping[str, Any]) -> list[str]:
    """`used` holds the settings that the run reads, under their dotted names."""
    return [sentence for name, sentence in _DEPARTURES.items() if used.get(name)]
