"""Slurm, Open MPI and make, as stand-ins that set the same variables and take the same commands."""

import os
import shlex
import signal
import subprocess
import sys
from unittest import mock

import jax
import pytest
from jax._src import distributed

from tests.gpu import conftest as gpu_tests
from tests.jobs.running import PATIENCE, ROOT, two_processes, wait_until
from tribes_jax.errors import InputError
from tribes_jax.jobs.hosts import Cluster


def slurm(rank, layout, visible="0,1,2,3", **more):
    job = {"SLURM_JOB_ID": 7, "SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_NTASKS": 8, "SLURM_PROCID": rank}
    own = {"SLURM_LOCALID": rank, "SLURM_STEP_TASKS_PER_NODE": layout, "CUDA_VISIBLE_DEVICES": visible}
    return job | own | more


def mpi(rank, tasks, version=4):
    numbers = {"SIZE": 8, "RANK": 4 + rank, "LOCAL_RANK": rank, "LOCAL_SIZE": tasks}
    older = {"OMPI_MCA_orte_hnp_uri": "4096.0;tcp://127.0.0.1:1"} if version == 4 else {}
    return {f"OMPI_COMM_WORLD_{name}": value for name, value in numbers.items()} | older


@pytest.fixture
def join(monkeypatch):
    """JAX's own reading of a launcher's variables, with no socket. Returns its state and its options."""
    state, options = distributed.State(), {}
    monkeypatch.setattr(distributed, "_jax", mock.MagicMock())
    monkeypatch.setattr(jax.distributed, "initialize", state.initialize)
    monkeypatch.setattr(jax.config, "update", options.__setitem__)
    monkeypatch.setattr(distributed.config, "update", options.__setitem__)

    def run(variables, devices=None, coordinator=None):
        with mock.patch.dict(os.environ, {name: str(value) for name, value in variables.items()}, clear=True):
            Cluster(coordinator).join(devices)
        return state, options.get("jax_cuda_visible_devices", "all")

    return run


@pytest.mark.parametrize(
    ("variables", "devices", "expected"),
    [
        (slurm(3, "4(x2)"), None, "3"),
        (slurm(0, "1(x8)"), None, "all"),
        (slurm(0, "1(x8)"), 4, "all"),
        (slurm(1, "2(x4)"), None, "2,3"),
        (slurm(1, "2(x4)"), 1, "1"),
        (slurm(1, "2(x2),4"), None, "1"),
        (slurm(3, "4(x2)", visible="0"), None, "all"),
        (slurm(1, "2(x4)", visible="0,1", SLURM_GPUS_PER_TASK=2), None, "all"),
        (slurm(1, "2(x4)", visible="2,3"), 2, "all"),
        (slurm(0, "1(x8)", JAX_LOCAL_DEVICE_IDS="2,3"), None, "2,3"),
        (mpi(0, 1), None, "all"),
        (mpi(3, 4), None, "3"),
        (mpi(1, 2), 4, "4,5,6,7"),
    ],
)
def test_a_nodes_gpus_are_shared_among_its_tasks(join, variables, devices, expected):
    assert join(variables, devices)[1] == expected


def test_open_mpi_5_needs_only_the_coordinator(join):
    state, gpus = join(mpi(3, 4, version=5), coordinator="127.0.0.1:1")
    assert (state.num_processes, state.process_id, gpus) == (8, 7, "3")
    with pytest.raises(InputError, match="together"):
        join({}, coordinator="127.0.0.1:1")


@pytest.mark.parametrize("error", [ValueError, RuntimeError])
def test_a_launcher_that_jax_cannot_read_is_bad_input(join, monkeypatch, error):
    monkeypatch.setattr(jax.distributed, "initialize", mock.Mock(side_effect=error("No mpi4py.")))
    with pytest.raises(InputError, match=r"\(No mpi4py\).*Open MPI 5, give --coordinator"):
        join(mpi(0, 1, version=5))


CACHE = """
import os, sys
homes, *_, address, _, _, _, index = sys.argv[1:]
del os.environ["JAX_COMPILATION_CACHE_DIR"]
os.environ["XDG_CACHE_HOME"] = homes.format(index)
import jax
from tribes_jax.jobs.devices import start_devices
from tribes_jax.jobs.hosts import Cluster
start_devices(cluster=Cluster(address, 2, int(index)))
print("cache:", jax.config.jax_compilation_cache_dir, flush=True)
"""


@pytest.mark.parametrize("home", ["shared", "node-{}"])
def test_processes_use_a_compilation_cache_only_if_all_see_it(tmp_path, home):
    outputs = [tmp_path / "0", tmp_path / "1"]
    with two_processes(("-c", CACHE), tmp_path / home, outputs=outputs) as children:
        assert [child.wait(PATIENCE) for child in children] == [0, 0], outputs[0].read_text()
    expected = tmp_path / "shared/tribes-jax/jax" if home == "shared" else None
    assert all(f"cache: {expected}\n" in output.read_text() for output in outputs)
    assert not list(tmp_path.glob("*/tribes-jax/jax/*"))


def commands(folder, **scripts):
    """An environment in which these shell scripts are commands."""
    for name, script in scripts.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    return os.environ | {"PATH": f"{folder}:{os.environ['PATH']}"}


TRAINER = """
import json, os, signal, sys, time
def pause(*_):
    time.sleep(0.3)
    print("saved", flush=True)
    sys.exit(int(os.environ["STATUS"]))
signal.signal(signal.SIGTERM, pause)
print(json.dumps(sys.argv[1:]), flush=True)
time.sleep(900 * bool(os.environ["WAIT"]))
sys.exit(int(os.environ["STATUS"]))
"""


@pytest.mark.parametrize(
    ("sent", "status", "events"),
    [
        ("USR1", 143, ["scancel --signal=TERM 7", "saved", "scontrol requeue 7"]),
        ("USR1", 1, ["scancel --signal=TERM 7", "saved"]),
        ("USR1", 0, ["scancel --signal=TERM 7", "saved"]),
        ("TERM", 143, ["saved"]),
        ("", 2, []),
        ("", 0, []),
    ],
)
def test_the_slurm_script_saves_first_and_requeues_only_a_pause(tmp_path, sent, status, events):
    env = commands(
        tmp_path,
        srun=f'echo $$ > step; exec {shlex.quote(sys.executable)} -c "$TRAINER" "$@"',
        scancel='echo scancel "$@"; kill -TERM "$(cat step)"',
        scontrol='echo scontrol "$@"',
    )
    env |= {"SLURM_JOB_ID": "7", "SLURM_CPUS_PER_TASK": "8"}
    env |= {"TRAINER": TRAINER, "STATUS": str(status), "WAIT": sent}
    output, script = tmp_path / "output", ["bash", ROOT / "examples/slurm.sbatch", "my $run", "--seed", "1"]
    with output.open("a") as file, subprocess.Popen(script, cwd=tmp_path, env=env, stdout=file) as job:
        if sent:
            wait_until(output.read_text, job, output)
            job.send_signal(signal.Signals[f"SIG{sent}"])
        if sent == "TERM":  # a preemption reaches the script and the tasks alike
            os.kill(int((tmp_path / "step").read_text()), signal.SIGTERM)
        assert job.wait(PATIENCE) == status
    started, *rest = output.read_text().splitlines()
    assert started.startswith('["--cpus-per-task=8", ') and started.endswith(
        '"--out=my $run", "--seed", "1"]'
    )
    assert rest == events


@pytest.mark.parametrize(("driver", "extra"), [("570.86.15", "cuda12"), ("580.65.06", "cuda")])
def test_make_installs_a_torch_for_the_same_cuda_as_jax(tmp_path, driver, extra):
    env = commands(tmp_path, **{"nvidia-smi": f"echo {driver}"})
    planned = subprocess.check_output(
        ["make", "--dry-run", "--always-make", "setup"], cwd=ROOT, env=env, text=True
    )
    *before, extras = (line for line in planned.splitlines() if "torch" in line)
    assert extras.endswith(f',{extra}]"')
    assert [line.rpartition("/")[2] for line in before] == ["cu126 torch"] * (extra == "cuda12")


@pytest.mark.parametrize(("asked", "expected"), [("tests/gpu/test_gpu.py::a", "cuda,cpu"), ("tests", None)])
def test_the_gpu_tests_take_a_gpu_without_make(monkeypatch, asked, expected):
    options = {}
    monkeypatch.setattr(jax.config, "update", options.__setitem__)
    monkeypatch.setattr(gpu_tests.devices, "_has_nvidia_gpu", lambda: True)
    gpu_tests.pytest_configure(mock.Mock(args=[asked], **{"invocation_params.dir": ROOT}))
    assert options.get("jax_platforms") == expected
