"""Durations that no end-to-end case can pin down, as a busy machine stretches any of them."""

import pytest

import runutils.ratelimit.main
import runutils.sqlock.settings
import runutils.watchdog.main
from runutils.common.cli.options import Tool

MODULES = {
    "ratelimit": runutils.ratelimit.main,
    "sqlock": runutils.sqlock.settings,
    "watchdog": runutils.watchdog.main,
}


@pytest.mark.parametrize(
    ("command_line", "setting", "seconds"),
    [
        ("ratelimit", "interval", 1),
        ("sqlock", "hold", 1),
        ("sqlock --skip", "hold", 1),
        ("sqlock --wait", "hold", 0),
        ("sqlock --timeout 5", "hold", 0),
        ("sqlock --wait --hold 3s", "hold", 3),
        ("sqlock", "grace_if_silent", 10),
        ("sqlock", "grace_if_gone", 1),
        ("sqlock -g 2s", "grace_if_silent", 2),
        ("sqlock --grace 2s", "grace_if_gone", 2),
        ("sqlock --grace 1h --lease 9s", "grace_if_silent", 3),
        ("watchdog", "idle", 60),
        ("watchdog", "grace", 10),
        ("watchdog -g 2s", "grace", 2),
        ("watchdog --grace 2s", "grace", 2),
    ],
)
def test_a_duration_has_its_default_or_the_value_given(command_line, setting, seconds):
    name, *options = command_line.split()
    _, arguments = Tool.load(name).parse([*options, "true"])
    assert getattr(MODULES[name].Settings(arguments), setting) == seconds
