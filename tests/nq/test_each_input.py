"""Lists and tables as people save them, and the results that come back."""

import os
from contextlib import closing

import pytest

from tests.support.helpers import assert_complaint, outcome, run, sh, touch
from tests.support.nq_jobs import nq, rows
from tests.support.terminal import INTERACTIVE_BASH, Terminal

PRINT = "printf", "%s|%s\\n", "{rate}", "{Full name}"


def arguments(*command, text):
    nq("--each", *command, input=text)
    nq("-w", "--status")
    return [row["command"][2:] for row in rows()]


def test_a_lone_cr_ends_a_line_and_blanks_are_no_line():
    assert arguments("true", "x", text="\ufeffa\r b \r\n \t\n\rc") == [["a"], [" b "], ["c"]]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("option", ["-q", "-0", "--csv"])
def test_utf_16_is_refused_by_name(encoding, option):
    text = os.fsdecode("name\r\nb\r\nc\r\n".encode(encoding))
    assert_complaint(run("nq", "--each", option, "echo", "{name}", input=text), "nq", "is UTF-16")
    assert rows() == []


@pytest.mark.parametrize("option", ["-q", "-0", "--csv"])
def test_an_endless_line_is_refused_in_bounded_memory(option):
    result = sh(f"ulimit -d 100000; yes | tr -d '\\n' | nq --each {option} echo {{name}}")
    assert_complaint(result, "nq", "over 1 MiB")


@pytest.mark.parametrize(
    "table",
    [
        'rate,full name\n0.5,"a,b;c"\n-1,\n',
        '\ufeff Rate ;FULL  NAME;\r\n0.5;"a,b;c";\r\n;;\r\n\r\n-1\r\n',
        "full name\tx\trate\ra,b;c\t1\t0.5\r\t2\t-1",
        'Sweep of March, 2026\n\nrate, full name\n0.5, "a,b;c"\n-1, \n',
        'sep=;\nrate;;\n"rate";"full name";note\n0.5;"a,b;c";"two\n\nlines"\n-1;;\n',
    ],
)
def test_a_table_gives_the_same_jobs_however_it_was_saved(table):
    assert arguments("--csv", *PRINT, text=table) == [["0.5", "a,b;c"], ["-1", ""]]


@pytest.mark.parametrize("table", ["rate\n0,5\n", "Rate\nx;rate\n1;0,5\n"])
def test_one_wanted_column(table):
    assert arguments("--csv", "true", "x", "{rate}", text=table) == [["0,5"]]


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("rate,name\n1,a\n", "no column {Full name} (the columns are: rate, name)"),
        ("rate,full name,Rate\n1,a,2\n", "more than one column {rate}"),
        ("rate,full name\n1,a\n0,5,b\n", "line 3 of the table: it has 3 cells"),
        ('rate,full name\n1,a\n2,"b\n3,c\n', "line 3 of the table: unexpected end"),
        ("", "the columns are: none"),
    ],
)
def test_a_bad_table_is_refused_before_any_job(table, cause):
    assert_complaint(run("nq", "--each", "--csv", *PRINT, input=table), "nq", cause)
    assert rows() == []


def test_a_table_needs_a_name_in_the_command():
    assert_complaint(run("nq", "--each", "--csv", "echo", input="a,b\n1,2\n"), "nq", "are: a, b")


def test_columns_stay_text_in_a_script_and_in_its_reruns():
    script = 'a=own; test -e fixed && echo ${a} {a} "{size (MB)}" | awk "{ print }"'
    nq("--each", "--csv", "sh", "-c", script, input='a,size (MB)\n"x; touch ran",{a}\n')
    nq("-w")
    touch("fixed")
    rerun = nq("--rerun", "--failed")
    nq("-w", "--status")
    run("sh", rerun)
    assert outcome(run("nqtail", "--bare")) == (0, "own x; touch ran {a}\n" * 2, "")
    assert not os.path.exists("ran")


def test_a_line_that_would_be_an_option_fails_alone():
    bad, _ = nq("--each", "-I", "@", "touch", "@", input="-x\ny\n").split()
    assert (run("nq", "-w", "--status").returncode, os.path.exists("y")) == (125, True)
    assert "would be read as an option: '-x'" in run("nqtail", bad).stdout


def test_bare_results_come_in_the_order_of_the_list():
    script = "printf '{}\\n[exited with status 0.]\\n.'; test {} != b || test -e fixed"
    nq("-j3", "--each", "sh", "-c", script, input="a\nb\nc\n")
    nq("-w")

    def printed(*options):
        return run("nqtail", "--bare", *options).stdout.replace("\n[exited with status 0.]\n", "")

    assert (printed("--state", "done"), printed("--state", "failed")) == ("a.c.", "b.")
    touch("fixed")
    nq("--rerun", "--failed")
    assert (printed(), printed("--state", "done"), printed("-a")) == (
        "a.b.c.",
        "a.b.c.",
        "a.b.b.c.",
    )


@pytest.mark.parametrize("command", ["nqtail", "nqtail -p", "runlog --show"])
def test_a_terminal_gets_the_command_spelt_out_and_the_output_as_it_is(command):
    job = "printf", "\\033[1mown%.0s", "\x1b]0;title\a"
    nq("-w", nq(*job))
    run("runlog", "--keep-stdout", *job)
    with closing(Terminal(*INTERACTIVE_BASH)) as terminal:
        terminal.prompt()
        terminal.type(command)
        shown = terminal.expect("\x1b[1mown")
    assert ("\\x1b]0;title\\x07" in shown, "\x1b]0;title" in shown) == (True, False)
    assert "\x1b]0;title" in run("nqtail").stdout
