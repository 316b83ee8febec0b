"""The comparison with TRL, on a small random base."""

import sys
from pathlib import Path

import pytest

from benchmarks.writing import one_turn
from benchmarks.writing.task import Job
from tests.models import reference


def test_time_in_nested_spans_counts_once():
    assert one_turn._covered([(5, 6), (0, 3), (1, 2), (2.5, 4)]) == 5


@pytest.mark.slow
def test_both_sides_write_as_much_and_the_ratio_is_of_their_times(tmp_path):
    from transformers import AutoTokenizer

    reference.torch_base("llama", vocab_size=49152).save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(Job().base).save_pretrained(tmp_path)
    job = Job(str(tmp_path), "float32", updates=2, episodes=8, group_size=4, reply_tokens=12, temperature=0.1)
    found = one_turn.compare(job, Path(sys.executable), {})
    ours, theirs = found["ours"], found["trl"]
    assert found["ratio"] == pytest.approx(theirs["seconds"][1] / ours["seconds"][1])
    assert ours["reply_tokens"] == theirs["reply_tokens"] == 12
    assert ours["trained_episodes"] == 16 and 0 < ours["compile_seconds"] < ours["whole_run_seconds"]
