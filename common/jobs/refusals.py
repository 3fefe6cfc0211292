"""Refusing a template that can work for no line, before any line is queued or taken.

These checks are not the Template's own, as it must still fill whatever a stored queue holds.
"""

import os
import re
from collections.abc import Callable

from runutils.common.cli import exits
from runutils.common.jobs import shellwords
from runutils.common.jobs.commands import FIND_ACTIONS
from runutils.common.jobs.template import Template
from runutils.common.process import programs

_FINDS = {"find", "gfind", "bfs"}
# After $ they are the shell's, and doubled braces are Go's.
_COUNTER = re.compile(r"(?<![${])\{[#%]\}")


def check_placeholders(template: Template, unique: str, slot: str) -> None:
    """`unique` and `slot` are what a script can write for GNU parallel's {#} and {%}."""
    for word in template.words if not template.marker else []:
        for counter in _COUNTER.findall(word):
            if counter not in template.placeholders:
                instead = unique if counter == "{#}" else slot
                raise exits.Failure(
                    f"{counter} is no placeholder here: '{word}'"
                    f" (write {instead} in a script of sh -c, or keep the braces with -I STRING)"
                )
    if any(map(_gives_line_to_find_action, template.survey.commands)):
        raise exits.Failure(
            "the {} after find's -exec would become the line"
            " (name the line with -I, as in: -I @ find @ -exec COMMAND {} +)"
        )


def _gives_line_to_find_action(words: list[str]) -> bool:
    is_find = is_action = False
    line = shellwords.mark("{}")
    for before, word in zip(["", *words], words, strict=False):
        if os.path.basename(word) in _FINDS:
            is_find = True
        elif is_find and word in FIND_ACTIONS:
            is_action = True
        elif word == ";" or (word == "+" and before == "{}"):
            is_action = False
        elif is_action and line in word:
            return True
    return False


def check_program(template: Template, may_yet_be_made: Callable[[], bool] = lambda: False) -> None:
    """Raise CannotStart if the command would be missing for every line."""
    program = template.words[0]
    if _is_a_script(template):
        message = f"command not found: '{program}' (no shell is involved: use sh -c '... {{}}')"
        raise programs.CannotStart(message, exits.NOT_FOUND)
    if template.names_program or programs.find_or_none(program):
        return
    if not may_yet_be_made():
        programs.find(program)


def _is_a_script(template: Template) -> bool:
    """Whether the command's first word has a blank that is no part of a path."""
    program = template.survey.commands[0][0]
    if not template.names_program:
        return " " in program.strip() and "/" not in program and not programs.find_or_none(program)
    directory = os.path.dirname(program.partition("\0")[0])
    if os.path.isdir(directory):
        program = program.removeprefix(directory)
    return bool(re.search(r"\s", program))
