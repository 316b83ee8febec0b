import json

import pytest

from tests.envs.babyai.game import reference
from tribes_jax.envs.babyai.settings import BabyAISettings


@pytest.fixture(scope="session")
def bare_wording(tmp_path_factory):
    path = tmp_path_factory.mktemp("wording") / "bare.toml"
    path.write_text(reference.WORDING)
    return str(path)


@pytest.fixture(scope="session")
def benchmark(bare_wording):
    """All 112 tasks under the mechanical rules, in words that are bare facts."""
    return BabyAISettings(tasks="benchmark-all", wording=bare_wording).text_world()


@pytest.fixture(scope="session")
def task_file(reference_data):
    return reference_data / "babyai" / "test.jsonl"


@pytest.fixture(scope="session")
def task_rows(task_file):
    return [json.loads(line) for line in task_file.read_text().splitlines()]
