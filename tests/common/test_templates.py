"""From a line to a command: it stays text, and has parts and columns."""

import os
import shlex
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from runutils.common import suite
from runutils.common.cli import exits
from runutils.common.jobs.template import Refused, Template
from tests.support.commands import PROGRAMS
from tests.support.helpers import need, outcome, run

# Each prints the line once, as one word.
CONTEXTS = [
    "p {}",
    'p "{}"',
    "p '{}'",
    "p ''{}\"\"",
    'x={}; p "$x"',
    ": \"it's\" 'a \" b' \\' \\\"; p {}",
    "# it's\np {}",
    'x=$(printf %s. {}); p "${x%.}"',
    'x="$(printf %s. \'{}\')"; p "${x%.}"',
    'x="$( (printf %s. "{}") )"; p "${x%.}"',
    'x="`printf %s. {}`"; p "${x%.}"',
    'x=$(cat <<END\n\'"{}.\nEND\n); x=${x#??}; p "${x%.}"',
    ": <<'END'\nit's\nEND\np {}",
    ": $((1 << (2 + 3))) $#; p {}",
    'p "${unset:-{}}"',
    "case {} in {}) p {};; esac",
    "f() { p {}; }; shift $#; f",
]
LINES = st.lists(
    st.sampled_from([*"'\"\\$`;|&<>(){}[]*?~#!=% \t\n-\udcffé", "{}", "{.}", "$(touch ran)"]),
    min_size=1,
    max_size=12,
).map("".join)


def filled(command, line, **options):
    template = Template(shlex.split(command), **options)
    template.check(line)
    return template.fill(line)


@pytest.mark.parametrize("shell", ["sh", "bash", "zsh"])
@settings(max_examples=40)
@example("'; touch ran; '\"; touch ran; \"\nEND\ntouch ran")
@given(line=LINES)
def test_a_line_comes_back_from_every_quoting_context(shell, line):
    contexts = CONTEXTS + ["p $'{}'", ": $'\\''; p {}"] * (shell != "sh")
    script = "\n".join(['p() { printf "%s\\0" "$@"; }', *contexts])
    result = run(*Template([need(shell), "-c", script]).fill(line))
    assert outcome(result) == (0, f"{line}\0" * len(contexts), "")
    assert not os.path.exists("ran")


@pytest.mark.parametrize(
    "command",
    [
        "bash -euo pipefail -c 'echo {}'",
        "bash --norc -c -- 'echo {}'",
        "retry -n 1 nice /bin/dash -ec 'echo {}'",
        "env -i sh -c 'echo {}'",
        "runlog --on-success 'echo {}' true",
        "env - ./runlog -d history --on-failure='echo {}' false",
        "retry -n 2 -d 0 --between 'echo {}' false",
    ],
)
def test_scripts_are_found_behind_options_and_wrappers(command):
    os.symlink(need("runlog"), "runlog")
    result = run(*filled(command, "x;  touch ran"))
    assert (result.stdout + result.stderr, os.path.exists("ran")) == ("x;  touch ran\n", False)


def test_every_hook_of_ours_is_known():
    declared = {tool.name: [o.name for o in tool.options if o.value == "CMD"] for tool in PROGRAMS}
    assert {name: hooks for name, hooks in declared.items() if hooks} == suite.HOOKS


def test_a_program_that_drops_the_variable_fails_and_does_not_run_on_nothing():
    Path("clean").write_text('#!/bin/sh\nexec env -i "$@"')
    os.chmod("clean", 0o755)
    result = run(*filled("./clean sh -c 'echo /{}'", "x"))
    assert (result.returncode != 0, result.stdout) == (True, "")


def test_no_value_stands_among_the_arguments_of_ssh():
    command = filled("ssh host sudo sh -c 'echo {}'", "secret")
    assert "secret" not in " ".join(command[command.index("ssh") :])


def test_a_script_that_is_only_the_line_runs_it():
    assert filled("sh -c {}", "a; b") == filled("sh -c", "a; b") == ["sh", "-c", "a; b"]


@pytest.mark.parametrize("shell", ["sh", "bash"])
def test_arithmetic_takes_only_numbers(shell):
    command = f"{shell} -c 'echo $(( ({{}} + 1) * 2 )) ${{}}'"
    assert run(*filled(command, "-4")).stdout == "-6 $-4\n"
    with pytest.raises(Refused, match="no number"):
        filled(command, "a[$(touch ran)]")


def test_a_quoted_here_document_is_refused():
    with pytest.raises(exits.Failure, match="here-document"):
        Template(["sh", "-c", "cat <<'END'\n{}\nEND"])


@pytest.mark.parametrize(
    ("command", "line"),
    [
        ("sort", "-ofile"),
        ("sort {}.txt --", "-ofile"),
        ("sort {/}", "dir/-ofile"),
        ("retry -- sort", "-ofile"),
        ("timeout -- 5 sort {}", "-ofile"),
        ("grep bash file", "-r"),
        ("sh", "-i"),
        ("head", "-5x"),
    ],
)
def test_a_line_does_not_become_an_option(command, line):
    with pytest.raises(Refused, match="option"):
        filled(command, line)


@pytest.mark.parametrize(
    ("command", "line"),
    [
        ("grep -- test", "-x"),
        ("retry -- touch --", "-x"),
        ("sh -c : sh", "-x"),
        ("nice bash -e script", "-x"),
        ("echo", "-1.5e3"),
    ],
)
def test_a_dash_is_allowed_where_it_is_no_option(command, line):
    assert filled(command, line) == [*shlex.split(command), line]


@pytest.mark.parametrize(
    ("line", "parts"),
    [
        ("in/a b.tar.gz", ["in/a b.tar", "a b.tar.gz", "in", "a b.tar"]),
        ("a.d/b", ["a.d/b", "b", "a.d", "b"]),
        ("{/}.c", ["{/}", "}.c", "{", "}"]),
        ("a.c", ["a", "a.c", ".", "a"]),
        ("/a", ["/a", "a", "/", "a"]),
        ("a/b/", ["a/b/", "", "a", ""]),
    ],
)
def test_parts_of_a_path(line, parts):
    assert filled("echo {.} {/} {//} {/.} {{.}}", line) == ["echo", *parts, "{{.}}"]


def test_with_a_marker_braces_are_the_commands_own():
    assert filled("jq '{} {.}' @", "f", marker="@") == ["jq", "{} {.}", "f"]
    assert run(*filled("sh -c 'echo {} %'", "a;  b", marker="%")).stdout == "{} a;  b\n"


@pytest.mark.parametrize(
    ("script", "printed"),
    [
        ('echo "$0|$1"', "a b|a b"),
        ('echo "${1%b}"', "a "),
        ('echo "$0|$1|$@"', "a b||"),
        ('echo "$0|$1|${*}"', "a b||"),
        ('echo "$1|"{}', "|a b"),
    ],
)
def test_a_last_script_gets_the_line_as_its_first_argument_too(script, printed):
    assert run(*Template(["nice", "sh", "-ec", script]).fill("a b")).stdout == f"{printed}\n"


def test_a_script_with_arguments_gets_the_line_once():
    assert filled("sh -c 'echo $1' sh", "a") == ["sh", "-c", "echo $1", "sh", "a"]


@pytest.mark.parametrize(
    "command",
    [
        "ssh host rm",
        "ssh -p 22 -oA=b -tt host -l me 'rm {}'",
        "ssh host wc -c {/}",
        "ssh host sh -c {}",
        "ssh host sh -c 'rm {}'",
        "ssh host \"sh -c 'rm {}'\"",
        "ssh host \"ssh inner rm '{}'\"",
        "retry -n 2 timeout 5 sudo -u sync /usr/bin/ssh host rm {}",
        "find . -exec ssh host rm {} ;",
        "flock -w 5 lock -c 'rm {}'",
        "flock lock --command 'rm {}'",
        "su - me -c 'rm {}'",
        "su -lc 'rm {}' me",
        "runuser --command='rm {}' me",
        "fish -c 'rm {}'",
        "tcsh -c 'rm {}'",
        "sh -c 'sh -c \"rm {}\"'",
        "sh -c \"cd / && bash -ec 'rm {}'\"",
        "sh -c 'if A=1 ssh host rm \"{}\"; then :; fi'",
        "sh -c 'x=$(ssh host rm {})'",
        "sh -c 'ssh host mkdir \"$(basename {})\"'",
        "sh -c 'ssh host rm \"$1\"'",
        "sh -c 'ssh host rm \"$@\"' sh",
        "sh -c 'ssh host <<END\nrm {}\nEND'",
        "sh -c 'eval rm {}'",
        "retry --between 'ssh host rm {}' true",
    ],
)
def test_only_a_plain_line_goes_where_it_is_parsed_again(command):
    assert filled(command, "a-1_é/b,c=d@e:f%+#~.txt")
    for line in ("Q3 report.txt", "a;b", "$x", "*", "~", "it's", "a\nb", "{a,b}"):
        with pytest.raises(Refused, match=r"parsed again.*\n?.*\(write ") as refusal:
            filled(command, line)
        assert refusal.value.status == 125


@pytest.mark.parametrize(
    "command",
    [
        "wc -c {}",
        "gzip -c {}",
        "flock lock gzip -c x/{}",
        "flock lock sh -c 'gzip -c {}'",
        "runuser -u me -- wc -c x/{}",
        "su -s /bin/sh -c 'rm {}' me",
        "ssh host {}",
        "ssh {} uptime",
        "ssh -i {} host uptime",
        "flock lock -c {}",
        "fish -c",
        "sh -c 'sh -c {}'",
        "echo ssh host rm {}",
        "nice cp -t ssh a b {}",
        "sh -c 'ssh host \"cat >x\" <{} 2> {}.log; rm {} # ssh host rm {}'",
        "sh -c 'ssh host ls | grep -c {}'",
        "bash -c 'ssh host rm \"$(printf %q {})\"'",
    ],
)
def test_any_line_goes_where_it_is_not(command):
    assert filled(command, 'it\'s; a \\ "$x"')


@pytest.fixture
def ssh(monkeypatch):
    """Like the real one, it joins its arguments for a shell."""
    Path("ssh").write_text('#!/bin/sh\nshift; exec sh -c "$*"')
    os.chmod("ssh", 0o755)
    monkeypatch.setenv("PATH", f"{os.getcwd()}:{os.environ['PATH']}")


@pytest.mark.parametrize(
    "script", ["printf %s {}", "printf %s '{}'", 'printf %s "{}"', "sh -c \"printf %s '{}'\""]
)
def test_a_line_that_ssh_is_given_arrives_whole(ssh, script):
    template, arrived = Template(["ssh", "host", script]), []
    for line in (f"a{character}b" for character in " \t\n'\"\\$`;|&<>()[]*?~#!=%^}"):
        try:
            template.check(line)
        except Refused:
            continue
        assert run(*template.fill(line)).stdout == line
        arrived.append(line)
    assert ("a b" in arrived) == (script != "printf %s {}")


@pytest.mark.parametrize(
    ("command", "line"),
    [
        ("ssh host rm {}", "Q3 report; $x"),
        ("ssh host rm {}", "it's \\ $x"),
        ("flock lock -c 'rm {}'", "it's \\ $x"),
        ("fish -c 'rm {}'", "it's \\ $x"),
        ("sh -c 'sh -c \"rm {}\"'", "it's \\ $x"),
    ],
)
def test_the_form_that_a_refusal_shows_is_safe(ssh, command, line):
    need(command.split()[0])
    with pytest.raises(Refused) as refusal:
        filled(command, line)
    form = str(refusal.value).partition("(write ")[2].removesuffix(")")
    assert run(*filled(form.replace("COMMAND", "printf %s"), line)).stdout == line
