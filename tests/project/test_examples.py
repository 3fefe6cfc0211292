"""Each example in the manual prints what the manual shows."""

import re

import pytest

from manual.pages import PAGE_OF, ROOT
from tests.support.examples import Step, examples_in, masked, outputs_of

PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/*.md")])
EXAMPLES = {
    f"{page.stem}: {heading}": steps
    for page in PAGES
    for heading, steps in examples_in(page).items()
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name):
    steps = EXAMPLES[name]
    real = [
        Step(step.command, masked(text))
        for step, text in zip(steps, outputs_of(steps), strict=True)
    ]
    assert real == [Step(step.command, masked(step.output)) for step in steps]


@pytest.mark.parametrize("name", sorted(set(PAGE_OF.values())))
def test_a_tools_page_opens_with_an_example_and_a_table(name):
    opening = (ROOT / f"docs/{name}.md").read_text().partition("\n## ")[0]
    assert re.search(r"(?s)```console\n\$ .*?\n[^$>`\n].*```.*\n\| To \|", opening)


def test_only_times_and_ids_are_masked():
    assert masked(",19b5e0c41a2.77  2026-03-06 03:00:00 1m2s pid 9") == "ID TIME TIME pid N"
    assert masked("3 failed, status 125\nq.done 2") == "3 failed, status 125\nq.done 2"


def test_the_steps_of_an_example_share_a_shell():
    commands = "x=1; false", "echo $? $x", "(sleep .1; echo late) &"
    steps = [Step(command, "one line\n") for command in commands]
    assert outputs_of(steps) == ["", "1 1\n", "late\n"]
