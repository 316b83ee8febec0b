"""A million rows fit in memory. With `-s`, this prints the figures of the manual."""

import csv
import json
import subprocess
import sys

import pyarrow
import pyarrow.parquet
import pytest

from tests.envs.dataset.data_files import user

COUNT = 1_000_000
STORY = (
    "A baker sells rolls at a market, and at noon she counts the coins in her tin and the rolls left. " * 2
)
# VmHWM, since ru_maxrss would start at the parent's.
START = """
import re, sys, time
from tribes_jax.envs.dataset.rows import read_prompts
from tribes_jax.envs.dataset.split import epoch_index, split_rows

rows = read_prompts(sys.argv[1], "--env.train")
split = split_rows(rows, None, 0.1)
first = rows[split.train[epoch_index(0, 0, len(split.train))]]
peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
print(len(split.train), rows[-1]["answer"], int(peak) * 1024, time.process_time())
"""


def write_million(path, chat):
    prompts = (f"{STORY}What is {at} + 1?" for at in range(COUNT))
    rows = ({"prompt": [user(text)] if chat else text, "answer": at + 1} for at, text in enumerate(prompts))
    if path.suffix == ".parquet":  # as one row group, the worst case
        parts = [
            pyarrow.Table.from_pylist([next(rows) for _ in range(10_000)]) for _ in range(COUNT // 10_000)
        ]
        pyarrow.parquet.write_table(pyarrow.concat_tables(parts), path, row_group_size=COUNT)
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerow(["prompt", "answer"])
            cells = ((json.dumps(row["prompt"]) if chat else row["prompt"], row["answer"]) for row in rows)
            csv.writer(file).writerows(cells)
        elif path.suffix == ".json":  # all on one line
            file.writelines(("," if at else "[") + json.dumps(row) for at, row in enumerate(rows))
            file.write("]")
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize("form", ["jsonl", "json", "csv", "parquet"])
@pytest.mark.parametrize("chat", [False, True], ids=["string", "chat"])
def test_a_million_rows_start_in_little_memory(tmp_path, form, chat):
    path = tmp_path / f"train.{form}"
    write_million(path, chat)
    output = subprocess.check_output([sys.executable, "-c", START, path])
    path.unlink()
    trained, last, peak, seconds = map(float, output.split())
    print(
        f"\n{form}, {'chats' if chat else 'strings'}: {seconds:.1f} s of CPU, {peak / 1e6:.0f} MB at the peak"
    )
    assert (trained, last) == (COUNT - 1000, COUNT)
    assert peak < 400e6  # the rows themselves, as Python objects, would take more
