"""What the options of lq work ask for."""

import os
import random

from runutils.common.cli import durations
from runutils.common.cli.options import Arguments, not_empty, whole_number
from runutils.common.jobs import refusals
from runutils.common.jobs.template import Template
from runutils.common.process import stack
from runutils.lq.client.connection import named_queue

_MOST = 2**31 - 2
_JITTER = 0.2
_LONGEST_DELAY = 3600.0


class Settings:
    def __init__(self, arguments: Arguments) -> None:
        self.server, self.queue = named_queue(arguments, takes_more=True)
        marker = arguments.get("--replace", not_empty, "")
        self.template = Template(arguments.command(after=1), marker)
        self.jobs = arguments.get("--jobs", whole_number(1), 1)
        self.drain = arguments.has("--drain")
        self.retries = arguments.get("--retries", whole_number(0, _MOST), 0)
        self.retry_delay = arguments.get("--retry-delay", durations.parse, 10.0)
        # Whether each command's stdout is held, and written as one block. See results.py.
        may_mix = self.jobs > 1 or self.retries > 0
        self.holds = may_mix and not arguments.has("--stream") and not stack.is_log(1)
        self.halt_after = arguments.get("--halt-after", whole_number(1), None)
        self.grace = arguments.get("--grace", durations.parse, 0.0)
        self.lease = max(arguments.get("--lease", durations.parse_positive, 30.0), 0.001)
        self.tries = arguments.get("--tries", whole_number(1, _MOST + 1), 0)
        refusals.check_program(self.template)
        refusals.check_placeholders(self.template, unique="$$", slot="$LQ_SLOT")

    def command_for(self, line: bytes) -> list[str]:
        """Return the words to run for a line, or raise Refused if it is unsafe in them."""
        self.template.check(text := os.fsdecode(line))
        return self.template.fill(text)

    def delay_after(self, attempt: int) -> float:
        """Return the seconds until a retry. They double with each attempt, up to a limit."""
        doubled = self.retry_delay * 2.0 ** min(attempt - 1, 64)
        longest = max(_LONGEST_DELAY, self.retry_delay)
        return min(doubled * random.uniform(1, 1 + _JITTER), longest)
