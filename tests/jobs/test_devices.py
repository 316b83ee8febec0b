import os

import jax
import pytest

from tests.jobs.running import PATIENCE, REAL, SMALL, STAND_IN, finish, process
from tribes_jax.config.presets import load_config
from tribes_jax.errors import InputError
from tribes_jax.jobs import devices
from tribes_jax.jobs.devices import start_devices
from tribes_jax.rl.settings import MeshSettings


@pytest.fixture
def configure():
    """Set JAX's options for one test, after it has started on its four CPU devices."""
    jax.devices()
    before = {name: getattr(jax.config, name) for name in ("jax_platforms", "jax_compilation_cache_dir")}
    yield jax.config.update
    for name, value in before.items():
        jax.config.update(name, value)


def test_simulated_devices_say_so(configure):
    assert str(start_devices(4)) == "Devices: 4 × cpu (simulated: they share the CPU's cores)"


def test_a_gpu_that_jax_cannot_use_stops_the_job_unless_the_cpu_was_chosen(configure, monkeypatch, tmp_path):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(devices, "_NVIDIA_FILES", (tmp_path / "nvidia0",))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    configure("jax_platforms", "cpu")
    assert start_devices().platform == "cpu"
    configure("jax_platforms", None)
    with pytest.raises(InputError, match=r"pip install .*JAX_PLATFORMS=cpu"):
        start_devices()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert start_devices().platform == "cpu"


def test_deterministic_adds_its_flags_once_and_keeps_the_users(configure, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_dump_hlo_as_text")
    start_devices(deterministic=True)
    assert str(start_devices(deterministic=True)).endswith("deterministic")
    assert os.environ["XLA_FLAGS"].split() == ["--xla_dump_hlo_as_text", *devices._DETERMINISTIC_FLAGS]


def test_the_cache_is_the_one_named_or_the_users_or_none(configure, monkeypatch, tmp_path):
    def cache(named, home):
        configure("jax_compilation_cache_dir", named)
        monkeypatch.setenv("XDG_CACHE_HOME", str(home))
        start_devices()
        return jax.config.jax_compilation_cache_dir

    (tmp_path / "file").touch()
    assert cache(str(tmp_path / "named"), tmp_path) == str(tmp_path / "named")
    assert cache(None, tmp_path) == str(tmp_path / "tribes-jax/jax")
    assert cache(None, tmp_path / "file") is None


def test_a_platform_that_is_not_there_is_bad_input(monkeypatch, tmp_path):
    monkeypatch.setenv("JAX_PLATFORMS", "cuda")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with process(REAL, "--out", tmp_path / "run", output=tmp_path / "output") as child:
        assert child.wait(PATIENCE) == 2
    assert "error: JAX cannot start its devices" in (tmp_path / "output").read_text()


@pytest.mark.parametrize(
    ("cores", "changes", "expected"),
    [
        (2, {}, 2),
        (3, {}, 2),
        (64, {}, 4),
        (4, {"rollout.worlds": 6}, 3),
        (4, {"mesh.data": 1}, 1),
        (4, {"model.base": "Qwen/Qwen3.5-9B"}, 1),
    ],
)
def test_only_the_embedded_base_gets_a_device_for_each_core(monkeypatch, cores, changes, expected):
    monkeypatch.setattr(devices, "usable_cores", lambda: cores)
    assert devices.quickest_cpu_devices(load_config(None, changes)) == expected


def test_only_a_sharded_base_gets_more_threads():
    start_devices(4, mesh=MeshSettings())
    assert "PJRT_NPROC" not in os.environ
    start_devices(4, mesh=MeshSettings(model=2))
    assert int(os.environ["PJRT_NPROC"]) >= 32


@pytest.mark.slow
def test_a_resume_with_other_worlds_simulates_devices_that_divide_them(tmp_path):
    run, output = tmp_path / "run", tmp_path / "output"
    assert "2 × cpu" in finish(STAND_IN, *SMALL, "--devices", 2, "--updates", 1, "--out", run, output=output)
    odd = "--rollout.worlds", 3, "--rollout.group-size", 3
    assert "1 × cpu" in finish(STAND_IN, "--resume", run, "--updates", 2, *odd, output=output)
