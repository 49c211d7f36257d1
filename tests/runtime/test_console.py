import logging
from types import SimpleNamespace

import pytest

import wisemae_ray
from wisemae_ray import console
from wisemae_ray.console import Pace, duration, log, progress
from wisemae_ray.runtime.command_log import command_log
from wisemae_ray.runtime.placement import run_calls


def estimates(times):
    """Finish one unit at each time. Yield each estimate of the time left, beside the truth."""
    pace = Pace(0)
    for done, now in enumerate(times[:-1], 1):
        if rate := pace.note(now, done):
            yield (len(times) - done) / rate, times[-1] - now


@pytest.mark.parametrize(
    ("times", "error"),
    [
        pytest.param([16 + 0.32 * unit for unit in range(200)], 0.01, id="a slow start"),
        pytest.param([600 * (1 + unit // 8) + unit % 8 for unit in range(160)], 0.9, id="eight workers in step"),
    ],
)
def test_no_estimate_of_the_time_left_is_far_off(times, error):
    found = [(guess, truth) for guess, truth in estimates(times) if truth > times[-1] / 4]

    assert found[0][1] > times[-1] / 2
    assert [guess for guess, _ in found] == pytest.approx([truth for _, truth in found], rel=error)


def test_an_hours_wait_for_workers_does_not_delay_the_estimate():
    pace = Pace(0)

    assert [pace.note(*mark) for mark in [(3600, 0), (3601, 10), (3602, 20), (3603, 30)]] == [None, None, None, 10]


def test_without_a_terminal_progress_is_a_line_now_and_then(monkeypatch, capsys):
    clock = iter([0, 21, 42, 63, 63])
    monkeypatch.setattr(console, "time", SimpleNamespace(monotonic=lambda: next(clock)))

    with progress("tiles", 30, "slides") as advance:
        for _ in range(3):
            advance()

    assert capsys.readouterr().err.splitlines() == [
        "tiles: 1 of 30 slides",
        "tiles: 2 of 30 slides, about 10 min left",
        "tiles: 3 of 30 slides, about 9 min left",
        "tiles: 3 slides in 63 s",
    ]


def test_durations_name_their_unit():
    assert [*map(duration, (48.2, 1560, 9000, 300_000))] == ["48 s", "26 min", "2.5 h", "3.5 days"]


def test_calls_in_this_process_share_one_count(monkeypatch, capsys):
    def halves(*_):
        yield 0.5
        return "trained"

    monkeypatch.setattr(console, "LOG_LINE_EVERY_S", -1)

    outcomes = run_calls([halves, halves], wisemae_ray.load_config(), "Training", wants_gpu=False, brief=True)

    assert outcomes == ["trained"] * 2
    assert capsys.readouterr().err.splitlines()[:4] == [f"Training: {share}%" for share in (25, 50, 75, 100)]


def test_each_command_shows_a_warning_once_and_logs_it_every_time(tmp_path, capsys):
    for _ in range(2):
        with command_log("mil", wisemae_ray.load_config(out=tmp_path)):
            for level in [logging.WARNING, logging.INFO] * 3:
                log.log(level, "Few %s.", "patients")

    assert capsys.readouterr().err.splitlines() == ["warning: Few patients.", *["Few patients."] * 3] * 2
    assert [path.read_text().count("WARNING Few") for path in tmp_path.glob("logs/*")] == [3, 3]
