"""Install with real pipx and pip, from a copy of the working tree, and run what it installed."""

import json
import os
import shlex
import shutil
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from filelock import FileLock

from runutils.common import __version__, suite
from tests.support import broken_transfer, imitation
from tests.support.gvisor import in_gvisor
from tests.support.helpers import assert_complaint, digest, need, run, sh
from tests.support.lq_redis import RedisServer
from tests.support.lq_server import Server

ROOT = Path(__file__).resolve().parents[2]
TOOLS = sorted({module.split(".")[1] for module in suite.COMMANDS.values()})
STACK = ["spew", "memoize", "retry", "-n", "1", "prefix", "--", "echo", "hello"]

pytestmark = pytest.mark.timeout(300)


def succeed(*command, **options):
    result = run(*command, timeout=240, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def scripts_of(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text())["project"]["scripts"]


class Pipx:
    """A pipx home of its own, whose scripts run with no sight of the checkout."""

    def __init__(self, home):
        self.home = home
        self.bin = home / "bin"
        self.man = home / "share" / "man"
        self.environment = {
            "PIPX_HOME": str(self.home),
            "PIPX_BIN_DIR": str(self.bin),
            "PIPX_MAN_DIR": str(self.man),
        }

    def install(self, spec, backend="uv"):
        need("pipx")
        succeed("pipx", "install", "--backend", backend, spec, env=self.environment, cwd="/")
        return self

    def run(self, script, *arguments, **variables):
        variables["PATH"] = f"{self.bin}:{os.defpath}"
        return succeed(self.bin / script, *arguments, env=variables)

    def check_scripts(self, scripts):
        for script in scripts:
            version = json.loads(self.run(script, "--version"))
            assert version == {"Path": f"runutils/{script}", "Version": __version__}
            assert script in self.run(script, "--help")
            self.check_man_page(script, 1)

    def check_man_page(self, name, section):
        """With no MANPATH, man looks beside each bin directory on PATH, as for ~/.local/bin."""
        found = succeed(
            need("man"), "-w", name, env={"PATH": f"{self.bin}:{os.defpath}", "MANPATH": ""}
        )
        page = Path(found.strip())
        assert page.is_relative_to(self.home)
        assert page.read_text() == (ROOT / "man" / f"{name}.{section}").read_text()

    def check_stack(self):
        assert self.run(*STACK).endswith("hello\n")
        assert self.run("memoize", "--cache-only", *STACK[2:]).endswith("hello\n")


@pytest.fixture(scope="session")
def made_once(tmp_path_factory):
    """Return a function that has make(directory) run once, however many xdist workers ask."""
    base = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        base = base.parent

    def once(name, make):
        directory = base / f"packaging-{name}"
        done = directory.with_suffix(".done")
        with FileLock(directory.with_suffix(".lock")):
            if not done.exists():
                shutil.rmtree(directory, ignore_errors=True)
                make(directory)
                done.touch()
        return directory

    return once


@pytest.fixture(scope="session")
def source(made_once):
    """What a build reads of the working tree, with the caches that use leaves in it."""

    def copy(directory):
        for package in ["common", *TOOLS]:
            shutil.copytree(
                ROOT / package, directory / package, ignore=shutil.ignore_patterns("__pycache__")
            )
            (directory / package / "__pycache__").mkdir()
            (directory / package / "__pycache__" / "stale.pyc").touch()
        shutil.copytree(ROOT / "man", directory / "man")
        for name in ["pyproject.toml", "LICENSE", ".gitignore", *ROOT.glob("README.md")]:
            shutil.copy(ROOT / name, directory)

    return made_once("source", copy)


@pytest.fixture(scope="session")
def wheel_of(made_once, source):
    def build(name, *arguments):
        need("uv")
        directory = made_once(f"dist-{name}", lambda out: succeed(*arguments, "-o", out))
        (wheel,) = directory.glob("*.whl")
        return wheel

    def wheel_of(name):
        if name == "suite":
            return build(name, "uv", "build", source)  # the sdist, then a wheel from the sdist
        return build(name, "uv", "build", "--wheel", source / name)

    return wheel_of


@pytest.fixture(scope="session")
def one_by_one(made_once, source):
    """Every tool, each installed from its folder into a venv of its own."""

    def install(home):
        for tool in TOOLS:
            Pipx(home).install(source / tool)

    return Pipx(made_once("one-by-one", install))


@pytest.fixture(scope="session")
def by_pipx(made_once, wheel_of):
    """The suite, from a wheel that was built from the sdist."""
    wheel = wheel_of("suite")
    return Pipx(made_once("by-pipx", lambda home: Pipx(home).install(wheel)))


@pytest.fixture(scope="session")
def by_pip(made_once, wheel_of):
    """A project's environment: the suite, beside strangers that have the names of two tools."""
    packages = ["watchdog==6.0.0", "retry==0.9.2", wheel_of("suite")]

    def install(environment):
        succeed(sys.executable, "-m", "venv", environment)
        succeed(environment / "bin/python", "-m", "pip", "install", *packages)

    return made_once("by-pip", install)


@pytest.fixture(params=["pipx", "pip"])
def environment(request, by_pipx, by_pip):
    """The virtual environment that holds the suite. Its tools are the only ones on PATH."""
    scripts = by_pipx.bin if request.param == "pipx" else by_pip / "bin"
    os.environ["PATH"] = f"{scripts}:{os.path.dirname(need('curl'))}:{os.defpath}"
    return (scripts / "spew").resolve().parents[1]


def test_the_suite_lists_every_tools_scripts():
    each_tools = {name: entry for tool in TOOLS for name, entry in scripts_of(ROOT / tool).items()}
    assert scripts_of(ROOT) == each_tools
    assert each_tools == {name: f"{module}:main" for name, module in suite.COMMANDS.items()}
    assert sorted(path.parent.name for path in ROOT.glob("*/pyproject.toml")) == TOOLS


@pytest.mark.parametrize("tool", TOOLS)
def test_a_tool_installs_alone_from_its_folder(one_by_one, tool):
    one_by_one.check_scripts(scripts_of(ROOT / tool))


def test_tools_installed_one_by_one_stack(one_by_one):
    one_by_one.check_stack()


def test_a_projects_own_packages_do_not_shadow_ours(by_pip, tmp_path):
    for name in "common", *TOOLS:
        Path(name).mkdir()
        Path(name, "__init__.py").write_text(f"raise SystemExit('the wrong {name}')\n")
    os.environ.update(PYTHONPATH=str(tmp_path), PATH=f"{by_pip / 'bin'}:{os.defpath}")
    assert " -E" not in (by_pip / "bin/spew").read_text(), "Python would ignore PYTHONPATH"
    for script in suite.COMMANDS:
        assert json.loads(succeed(script, "--version"))["Version"] == __version__
    assert succeed("spew", "watchdog", "retry", "printenv", "PYTHONPATH") == f"{tmp_path}\n"


def test_the_strangers_in_a_projects_environment_still_import(by_pip):
    succeed(by_pip / "bin/python", "-c", "import watchdog.observers; from retry import retry")


@pytest.mark.parametrize(("fuse", "program"), [("1", "spew"), ("0", "retry")])
def test_an_installers_launchers_fuse(environment, fuse, program):
    """A fused retry is a fork of spew, and so has spew's command line."""
    look = ["sh", "-c", "tr '\\0' '\\n' </proc/$PPID/cmdline"]
    words = succeed("spew", "retry", *look, env={"RUNUTILS_FUSE": fuse}).splitlines()
    assert [os.path.basename(word) for word in words if word.startswith("/")][1] == program


@pytest.mark.parametrize("system", ["native", "imitated", "gvisor"])
def test_the_installed_stack_prints_the_whole_page_after_a_broken_transfer(environment, system):
    if system == "imitated":
        launchers = imitation.launchers(["bsd", "nfs"], environment)
        os.environ["PATH"] = f"{launchers}:{os.environ['PATH']}"
    server = shlex.join([sys.executable, "-I", broken_transfer.__file__])
    script = f"{server} spew memoize retry prefix -- curl -fsS"
    result = (in_gvisor if system == "gvisor" else sh)(script, env={"no_proxy": "127.0.0.1"})
    assert result.returncode == 0, result.stderr
    assert result.stderr.count('"GET / ') == 2
    page = "".join(line.partition("\t")[2] for line in result.stdout.splitlines(keepends=True))
    assert digest(page) == digest(broken_transfer.PAGE)


def test_a_tool_installs_from_a_git_url(source, tmp_path):
    need("git")
    repository = shutil.copytree(source, tmp_path / "repository")
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in [["init"], ["add", "."], ["commit", "-m", "Add the tools"]]:
        succeed(*git, *arguments, env={"GIT_CONFIG_GLOBAL": os.devnull})

    pipx = Pipx(tmp_path / "pipx").install(f"git+{repository.as_uri()}#subdirectory=retry")

    assert os.listdir(pipx.bin) == ["retry"]
    assert pipx.run("retry", "-n", "1", "echo", "hello") == "hello\n"
    pipx.check_man_page("retry", 1)


def test_the_suite_installs_from_a_wheel_built_from_the_sdist(by_pipx):
    by_pipx.check_scripts(scripts_of(ROOT))
    by_pipx.check_man_page("runutils", 7)
    by_pipx.check_stack()


@pytest.mark.parametrize("folder", [".", "lq"])
def test_lq_names_the_command_that_installs_its_missing_extra(source, tmp_path, spawn, folder):
    pipx = Pipx(tmp_path / "pipx").install(source / folder)
    store = ("--store", RedisServer(spawn).url)
    result = run(pipx.bin / "lq", *store, "0")
    assert_complaint(result, "lq", "needs the extra [redis]")

    cure = result.stderr.partition(", run ")[2]
    succeed("sh", "-c", cure, env=pipx.environment | {"PIPX_DEFAULT_BACKEND": "uv"}, cwd=source)

    server = Server(spawn, *store, env={"PATH": str(pipx.bin)})
    assert server.ok("POST", "/q", b"x") == b"1\n"


@pytest.mark.parametrize("name", ["suite", *TOOLS])
def test_a_wheel_holds_its_packages_and_man_pages_and_nothing_else(wheel_of, source, name):
    packages = ["common", *TOOLS] if name == "suite" else ["common", name]
    expected = {
        f"runutils/{path.relative_to(source)}"
        for package in packages
        for path in (source / package).rglob("*")
        if path.is_file() and path.name != "pyproject.toml" and path.suffix != ".pyc"
    }
    if name == "suite":
        pages = [*(f"man1/{script}.1" for script in scripts_of(source)), "man7/runutils.7"]
        data = f"runutils-{__version__}.data"
    else:
        pages = [f"man1/{script}.1" for script in scripts_of(source / name)]
        data = f"runutils_{name}-{__version__}.data"
    expected |= {f"{data}/data/share/man/{page}" for page in pages}
    with zipfile.ZipFile(wheel_of(name)) as wheel:
        assert {path for path in wheel.namelist() if ".dist-info/" not in path} == expected
