"""The option tables, the help, the pages in docs/ and the man pages all say the same."""

import re
import shutil
import tomllib

import pytest

from manual import helptext
from manual.pages import COMMANDS, PROGRAMS, ROOT, generated
from runutils.common import suite
from runutils.common.cli.helptext import help_entries
from tests.support.helpers import need, outcome, run

MAN_PAGES = sorted((ROOT / "man").iterdir())
MARKDOWN = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
READ_BY_LIBRARIES = {"TZ", "SSL_CERT_FILE"}

each_command = pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.name)
each_man_page = pytest.mark.parametrize("page", MAN_PAGES, ids=lambda page: page.name)


def rendered(page):
    """The page as a reader sees it, on one line."""
    result = run(need("mandoc"), "-T", "utf8", "-O", "width=1000", page)
    assert result.returncode == 0, result.stderr
    return " ".join(re.sub(".\b", "", result.stdout).split())


def variables_of(command):
    return dict(helptext.rows(helptext.titled_sections(command.help())["Environment"]))


def prose_of(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchor_of(heading):
    """The URL fragment that GitHub gives to a heading."""
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


@pytest.fixture
def docs(tmp_path, monkeypatch):
    """A copy of docs/, from which the manual is then generated."""
    monkeypatch.setattr("manual.pages.ROOT", tmp_path)
    return shutil.copytree(ROOT / "docs", tmp_path / "docs")


def test_generated_files_are_current():
    files = generated()
    stale = [path.name for path, text in files.items() if path.read_text() != text]
    assert not stale, "run `just docs`"
    assert set(MAN_PAGES) <= set(files)


def test_the_manual_covers_every_script():
    scripts = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
    assert sorted(PROGRAMS) == sorted(scripts)


@each_man_page
def test_mandoc_finds_no_fault(page):
    assert outcome(run(need("mandoc"), "-T", "lint", page)) == (0, "", "")


@each_man_page
def test_no_markdown_shows_in_a_man_page(page):
    assert not re.findall(r"`|\]\(|\|---|<!--|\\f[BIR]", rendered(page))


@each_command
def test_the_command_prints_its_help_within_80_columns(command):
    assert outcome(run(*command.name.split(), "--help")) == (0, command.help(), "")
    assert [line for line in command.help().splitlines() if len(line) > 80] == []


@each_command
def test_options_that_outgrow_a_screen_are_grouped(command):
    sections = helptext.titled_sections(command.help())
    groups = [body for title, body in sections.items() if title.lower().endswith("options")]
    assert max(body.count("\n") for body in groups) <= 24


@each_command
def test_the_help_lists_the_options_of_the_table(command):
    listed = [(entry.spellings, entry.value) for entry in help_entries(command.help())]
    assert sorted(listed) == sorted((each.spellings, each.value) for each in command.all_options)


@each_command
def test_the_help_pairs_variables_with_options_as_the_table_does(command):
    documented = {
        variable: found[1]
        for variable, meaning in variables_of(command).items()
        if (found := re.match(r"the default for (--[\w-]+)", meaning))
    }
    assert documented == {option.env: option.name for option in command.all_options if option.env}


@each_command
def test_the_help_names_only_variables_that_the_code_knows(command):
    packages = ["common", suite.COMMANDS[command.program].split(".")[1]]
    code = "".join(path.read_text() for name in packages for path in ROOT.glob(f"{name}/**/*.py"))
    assert {name for name in variables_of(command) if f'"{name}"' not in code} <= READ_BY_LIBRARIES


@each_command
def test_the_man_page_holds_all_of_the_help(command):
    program = command.name.split()[0]
    page = rendered(ROOT / "man" / f"{program}.1")
    for block in command.help().split("\n\n")[1:]:
        assert " ".join(re.sub(r"\A[\w ]+:\n", "", block).split()) in page


@pytest.mark.parametrize("page", MARKDOWN, ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    def resolves(target):
        name, _, anchor = target.partition("#")
        path = page.parent / name if name else page
        if not (anchor and path.exists()):
            return path.exists()
        headings = re.findall(r"^#+ (.+)", prose_of(path), flags=re.MULTILINE)
        return anchor in map(anchor_of, headings)

    targets = re.findall(r"\]\(([^)]+)\)", re.sub(r"`[^`]*`", "", prose_of(page)))
    assert [target for target in targets if "://" not in target and not resolves(target)] == []


@pytest.mark.parametrize("page", MARKDOWN, ids=lambda page: page.name)
def test_prose_fits_in_100_columns(page):
    lines = prose_of(page).splitlines()
    assert [line for line in lines if len(line) > 100 and not line.startswith("|")] == []


def test_each_group_of_options_is_a_section():
    text = "Usage: x\n\nDo.\n\nOptions:\n  -a  one\n\nOther options:\n      --bee N  two\n"
    sections = helptext.to_roff(text)
    assert sections["Options"] == ".TP\n\\fB\\-a\\fR\none\n"
    assert sections["Other options"] == ".TP\n\\fB\\-\\-bee\\fR \\fIN\\fR\ntwo\n"


@pytest.mark.parametrize("text", ["> quoted", "- a\n  - nested", "a <b> tag", "#### deep"])
def test_markdown_with_no_translation_is_refused(docs, text):
    with open(docs / "spew.md", "a") as page:
        page.write(f"\n{text}\n")
    with pytest.raises(ValueError, match="no roff"):
        generated()
