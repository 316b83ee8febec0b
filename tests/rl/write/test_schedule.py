import pytest

from tribes_jax.errors import InputError
from tribes_jax.rl.settings import IntrinsicSettings, LossSettings, ScheduleSettings
from tribes_jax.rl.write.schedule import Phase, phase_at, phases


def first(count, loss=None, intrinsic=None, **schedule):
    settings = (
        LossSettings(**loss or {}),
        ScheduleSettings(**schedule),
        IntrinsicSettings(**intrinsic or {}),
    )
    return [phase_at(update, *settings) for update in range(1, count + 1)]


def test_the_phases_come_in_order_and_switch_after_the_named_update():
    switch = {"switch_after": 4, "then_objective": "clipped", "then_echo": 0.0}
    assert first(6, {"echo": 0.5}, observe_updates=1, imitate_updates=2, **switch) == [
        Phase("echo", 1.0),
        *[Phase("imitation", 0.0)] * 2,
        Phase("dppo", 0.5),
        *[Phase("clipped", 0.0)] * 2,
    ]


def test_a_switched_run_is_its_twin_until_the_switch():
    assert first(51, switch_after=50, then_echo=1.0) == [*first(50), Phase("dppo", 1.0)]


def test_the_intrinsic_weight_falls_from_the_first_update_that_reinforces():
    intrinsic = {"signal": "progress", "weight": 0.2, "anneal_updates": 2}
    delayed = first(5, None, intrinsic, observe_updates=1)
    switched = first(5, {"objective": "echo", "echo": 1}, intrinsic, switch_after=1, then_objective="dppo")
    assert [one.intrinsic for one in delayed] == [one.intrinsic for one in switched] == [0, 0.2, 0.1, 0, 0]


@pytest.mark.parametrize(
    ("schedule", "cure"),
    [
        ({"then_echo": 1.0}, "--schedule.switch-after"),
        ({"switch_after": 3}, "--schedule.then-objective"),
        ({"switch_after": 3, "then_echo": 1.0, "imitate_updates": 4}, "give 4 or more"),
    ],
)
def test_a_schedule_that_cannot_be_meant_is_refused(schedule, cure):
    with pytest.raises(InputError, match=cure):
        ScheduleSettings(**schedule)


def test_a_phase_with_no_loss_is_refused():
    with pytest.raises(InputError, match=r"--loss\.echo"):
        LossSettings(objective="echo")
    with pytest.raises(InputError, match="nothing to learn"):
        phases(
            9, LossSettings(), ScheduleSettings(switch_after=3, then_objective="echo"), IntrinsicSettings()
        )
