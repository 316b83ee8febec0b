"""The Python API. Its policies are tested on trained weights, in examples/test_signalling.py."""

import functools
import signal
import subprocess
import sys

import pytest

import tribes_jax
from tests.jobs.conftest import stand_in  # noqa: F401
from tests.jobs.running import SMALL, read, state, train, updates
from tribes_jax import InputError


@pytest.mark.usefixtures("stand_in")
def test_train_does_what_the_command_does(tmp_path):
    assert train(*SMALL, "--out", tmp_path / "a", "--updates", 3, "--seed", 2, "--optim.lr", 0.01) == 0
    run = tribes_jax.train(SMALL[1], out=tmp_path / "b", updates=3, seed=2, optim={"lr": 0.01})
    assert run == tmp_path / "b" and state(run) == state(tmp_path / "a")
    assert read(run / "config.json") == read(tmp_path / "a/config.json")


def test_an_interrupt_saves_the_run_and_leaves_the_process_alive(stand_in, tmp_path, request):  # noqa: F811
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    stand_in[3] = lambda _: signal.raise_signal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        tribes_jax.train(SMALL[1], out=tmp_path, updates=4)
    assert read(tmp_path / "latest.json")["update"] == 2
    stand_in.clear()
    assert updates(tribes_jax.train(resume=tmp_path)) == [1, 2, 3, 4]


def test_evaluate_seats_a_scripted_player():
    result = tribes_jax.evaluate(
        "insider", episodes=5, env={"name": "examples.signalling:Listening"}, agent={"kind": "write"}
    )
    assert (result["episodes"], result["metrics"]["success"]["mean"]) == (5, 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tribes_jax.train(optim={"rate": 1}), "Did you mean --optim"),
        (lambda: tribes_jax.train(loss={"custom": lambda actions: 0}), "top of a module"),
        (lambda: tribes_jax.train(loss={"custom": functools.partial(abs)}), "top of a module"),
        (lambda: tribes_jax.evaluate("random", episodes=0), "episodes is"),
        (lambda: tribes_jax.load_policy("no/such/run"), "does not exist"),
    ],
)
def test_bad_input_raises_one_error(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_help_and_the_package_import_no_jax():
    code = (
        "import sys, tribes_jax; from tribes_jax.cli.main import COMMANDS, main; tribes_jax.train\n"
        "main(['--help'])\n"
        "for name in COMMANDS:\n"
        "    try: main([name, '--help'])\n"
        "    except SystemExit: assert 'jax' not in sys.modules, name\n"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("usage: tribes") == 14
