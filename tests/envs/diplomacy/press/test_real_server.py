"""A phase against a server that we did not write."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.envs.diplomacy.press.playing import Game, play_out

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def served(tmp_path):
    for name in ("openai", "fastapi", "uvicorn", "huggingface_hub"):
        pytest.importorskip(name)
    program = Path(sys.executable).with_name("transformers")
    if not program.exists():
        pytest.skip("transformers is not installed")
    from huggingface_hub import snapshot_download

    folder = snapshot_download(MODEL, allow_patterns=["config.json", "tokenizer*.json", "model.safetensors"])
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    log = tmp_path / "server.log"
    command = [program, "serve", folder, "--host", "127.0.0.1", "--port", str(port), "--device", "cpu"]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    with log.open("w") as output:
        process = subprocess.Popen(
            [*command, "--dtype", "float32"], env=environment, stdout=output, stderr=output
        )
    try:
        deadline = time.monotonic() + 300
        while not _listening(port):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.5)
        yield f"http://127.0.0.1:{port}/v1", folder
    finally:
        process.kill()
        process.wait()


def _listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.slow
def test_a_phase_against_transformers_serve(served):
    url, model = served
    game = Game(
        opponents=("hold", "england=endpoint", "germany=endpoint"),
        endpoint_url=url,
        endpoint_model=model,
        endpoint_max_tokens=8,
        endpoint_may_hold=True,  # so small a model calls no tool
        brief=True,
        phases=1,
        turns=2,
    )
    [episode] = play_out(game.world, [game.episode], "terse")
    outcome, usage = episode.outcome(), game.world.usage()
    assert (outcome.stop, outcome.error, outcome.metrics["phases"]) == ("game_done", None, 1)
    # Eight tokens hold no orders, and that is reported.
    assert (outcome.metrics["opponent_turns"], outcome.metrics["opponent_holds"]) == (4, 2)
    assert (usage["endpoint_calls"], usage["endpoint_failures"], usage["endpoint_empty_replies"]) == (5, 0, 0)
    assert 5 <= usage["endpoint_reply_tokens"] <= 40 < usage["endpoint_prompt_tokens"]
