"""Tab, pressed in real shells on a real terminal."""

import os
import shutil
import sys
from contextlib import closing
from pathlib import Path

import pytest

from runutils.common.cli.options import ROOT
from tests.support.helpers import need, run, touch
from tests.support.terminal import Terminal

BASH_COMPLETION = "/usr/share/bash-completion/bash_completion"
# Each shell gets a `greet` with a completion of its own, and Ctrl-T to write out the line and
# clear it.
BASH = r"""
eval "$(spew --completions bash)"
_greet() {
    [[ $COMP_LINE == 'greet '* && ${COMP_WORDS[0]} == greet && $COMP_POINT == "${#COMP_LINE}" ]] &&
        COMPREPLY=($(compgen -W 'world --loudly' -- "${COMP_WORDS[COMP_CWORD]}"))
}
complete -F _greet greet
complete -W 'listed' by-words
complete -C 'echo printed; :' by-program
bind -x '"\C-t": echo "$READLINE_LINE" >line; READLINE_LINE=; echo "<""done>"'
"""
ZSH = r"""
autoload -Uz compinit && compinit -u -D
eval "$(spew --completions zsh)"
_greet() { [[ $words[1] == greet ]] && compadd -- world --loudly }
compdef _greet greet
show() { print -r -- $BUFFER >line; BUFFER=; echo "<""done>" }
zle -N show; bindkey -e; bindkey '^T' show
"""
FISH = r"""
spew --completions fish | source
function greet; end
complete -c greet -f -a world
complete -c greet -l loudly
set -g fish_autosuggestion_enabled 0
bind \ct 'commandline >line; commandline ""; echo "<""done>"'
"""
SHELLS = {
    "bash": (("bash", "--norc", "-i"), BASH),
    "bash-completion": (("bash", "--norc", "-i"), f". {BASH_COMPLETION}{BASH}"),
    "zsh": (("zsh", "-f", "-i"), ZSH),
    "fish": (("fish", "--private", "-i"), FISH),
}

HERE, NAMED, INHERITED = ",0000000000a.1", ",0000000000b.22", ",0000000000c.333"
# Tab is pressed at the |, and adds what follows it.
LINES = f"""
retry --tot|al-timeout
retry -n 3 --last|-output
prefix --se|p
retry -b fib|onacci
retry -vb fib|onacci
retry -bfib|onacci
retry --backoff=fib|onacci
spew --completions z|sh
watchdog -s TER|M
watchdog --signal=INT,KI|LL
memoize --env SOME_VARI|ABLE
memoize --dep not|es.txt
memoize --file=not|es.txt
memoize -fnot|es.txt
memoize -f two|\\ words
once --dir no|ok/
retry -n not|
retry ratelimi|t
retry -- ratelimi|t
retry greet wo|rld
retry greet --lou|dly
retry greet --tot|
retry -n 3 -- greet wo|rld
retry -n3 greet wo|rld
retry --max=3 greet wo|rld
retry -vn 3 greet wo|rld
prefix -p 'a b' -d -- greet wo|rld
retry unheard-of not|es.txt
spew memoize -t 1h retry --backoff=lin|ear
spew -- memoize -t1h retry --max=3 -- prefix -s nq -q greet wo|rld
sqlock -u mysql://me@host:1/db greet wo|rld
nqterm -j 2 greet wo|rld
nq -t greet wo|
nq -w ,|{INHERITED[1:]}
nq --dir . -k ,|{HERE[1:]}
nq --test --dir=nook ,|{NAMED[1:]}
nq -w --dir ~/nook ,|{NAMED[1:]}
nq -w --dir "$HOME/nook" ,|{NAMED[1:]}
nq -w {HERE} --statu|s
nq -l ,|
retry nqtail -q --dir nook ,|{NAMED[1:]}
nqtail --dir 'my queue' ,|{INHERITED[1:]}
nqtail --dir missing ,|
lq wo|rk
lq ad|d
lq req|ueue
lq add wo|
lq add todo not|
lq add todo a b --fir|st
lq list -n 3 todo.failed --lo|ng
lq 8080 --tls-c|ert
lq work --dra|in
lq work localhost:8080/todo --dra|in
lq work -j 2 localhost:8080/todo --tries 3 -- greet wo|rld
""".strip().splitlines()
ONLY_IN = {
    "bash": ["retry by-words li|sted", "retry by-program |printed"],
    "bash-completion": ["retry -n3 find . -maxd|epth", "time retry --backoff=fib|onacci"],
    "zsh": ["retry -n3 find . -maxd|epth"],
    "fish": ["retry -n3 find . -maxd|epth"],
}


@pytest.fixture
def home(tmp_path):
    for folder in "nook", "my queue", ".local/share/fish/generated_completions":
        os.makedirs(folder)
    for name in "notes.txt", "two words", HERE, f"nook/{NAMED}", f"my queue/{INHERITED}":
        touch(name)
    touch("nook/,not-a-job")
    for name in [name for name in os.environ if name.startswith("XDG_")]:
        del os.environ[name]
    os.environ.update(HOME=str(tmp_path), NQDIR="my queue", SOME_VARIABLE="1")


@pytest.mark.usefixtures("home")
@pytest.mark.parametrize("shell", SHELLS)
def test_tab_completes(shell):
    argv, setup = SHELLS[shell]
    need(argv[0])
    if shell == "bash-completion" and not os.path.exists(BASH_COMPLETION):
        need(BASH_COMPLETION)
    Path("setup").write_text(f'{setup}\necho "<""ready>"\n')
    lines, completed = [*LINES, *ONLY_IN[shell]], []
    with closing(Terminal(*argv)) as terminal:
        terminal.resize(24, 200)
        terminal.type("source ./setup")
        terminal.expect("<ready>")
        for line in lines:
            terminal.press(line.partition("|")[0] + "\t\x14")
            shown = terminal.expect("<done>")
            assert "_runutils" not in shown
            completed.append(Path("line").read_text().rstrip())
    assert completed == [line.replace("|", "") for line in lines]


@pytest.mark.usefixtures("home")
def test_options_are_described_from_the_help():
    script = "spew --completions fish | source; complete -C 'retry --cod'"
    assert run(need("fish"), "-c", script).stdout == (
        "--code\tretry only these statuses, as in 7,28; with 0, go on while COMMAND passes\n"
    )


def script_of_a_tool_alone(tool, shell):
    for package in "common", tool:
        shutil.copytree(f"{ROOT}/{package}", f"{tool}-alone/runutils/{package}")
    main = f"from runutils.{tool}.main import main; main()"
    return run(sys.executable, "-S", "-c", main, "--completions", shell, cwd=f"{tool}-alone").stdout


@pytest.mark.parametrize(
    ("shell", "probe"),
    [
        ("bash", 'echo "${_runutils_spellings[once]}"'),
        ("zsh", 'echo "$_runutils_described[once]"'),
        ("fish", "string match 'once *' $_runutils_options"),
    ],
)
def test_tools_installed_one_by_one_add_up(shell, probe):
    once, spew = (script_of_a_tool_alone(tool, shell) for tool in ("once", "spew"))
    for scripts in ([once, spew], [once, spew, once]):
        result = run(need(shell), "-c", "\n".join([*scripts, probe]), env={"HOME": os.getcwd()})
        assert result.stdout.count("--stuck") == 1, result.stderr


def test_a_tool_alone_leaves_other_names_to_their_owners():
    script = script_of_a_tool_alone("once", "bash")
    result = run("bash", "-c", f"complete -W theirs retry\n{script}\ncomplete -p")
    assert sorted(result.stdout.splitlines()) == [
        "complete -F _runutils once",
        "complete -W 'theirs' retry",
    ]
