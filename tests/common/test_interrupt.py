"""Ctrl-C while a tool is still being imported, or on its way out."""

import os
import signal
import sys

import pytest

from runutils.common import suite
from runutils.common.cli.options import ROOT
from runutils.nq.running.parking import WAKE_SCRIPT
from tests.support.helpers import need, outcome, run

INTERRUPT_AT = """
import os, sys
sys.addaudithook(lambda event, about: event == "import" and about[0] == {!r} and os.kill({}))
""".format


def interrupted_at(module, code, *arguments):
    hook = INTERRUPT_AT(module, f"os.getpid(), {signal.SIGINT:d}")
    return outcome(run(sys.executable, "-c", hook + code, *arguments))


@pytest.mark.parametrize("script", suite.COMMANDS)
def test_a_tool_dies_of_it_in_silence(script):
    launch = f"del sys.argv[0]; import {suite.COMMANDS[script]}"
    assert interrupted_at("runutils.common.cli.options", launch, need(script)) == (
        -signal.SIGINT,
        "",
        "",
    )


def test_so_does_a_job_that_is_waking_up():
    assert interrupted_at("runutils.common.cli.options", WAKE_SCRIPT, os.path.dirname(ROOT)) == (
        -signal.SIGINT,
        "",
        "",
    )


def test_another_program_that_imports_us_keeps_its_handler():
    code = "import runutils.once.main, signal; print(signal.getsignal(signal.SIGINT).__name__)"
    assert outcome(run(sys.executable, "-c", code)) == (0, "default_int_handler\n", "")


def test_there_is_no_traceback_after_an_event_loop_has_closed():
    code = """
import asyncio, signal
from runutils.common import program
from runutils.common.cli.options import Tool

async def serve():
    asyncio.get_running_loop().add_signal_handler(signal.SIGINT, print)

program.run(Tool("lq", (), lambda _: asyncio.run(serve()) or signal.raise_signal(signal.SIGINT)))
"""
    assert outcome(run(sys.executable, "-c", code, "0")) == (-signal.SIGINT, "", "")
