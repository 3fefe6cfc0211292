import os
from contextlib import ExitStack
from unittest import mock

import hypothesis
import pytest

from tests.support import imitation, sandbox

pytest.register_assert_rewrite("tests.support.helpers")
sandbox.give_children_default_signals()
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def isolation(tmp_path, tmp_path_factory, monkeypatch):
    """Work in tmp_path with fresh state, and fail if a process outlives the test."""
    mark = sandbox.new_mark()
    env = sandbox.clean_environment(tmp_path_factory.mktemp("sandbox"), mark)
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ, env, clear=True):
        yield
    if leftovers := sandbox.end_leftovers(mark, grace=5):
        pytest.fail("\n".join(leftovers), pytrace=False)


@pytest.fixture
def imitate(isolation):
    """`imitate("bsd", "nfs")` has the tools on PATH run as on those systems. Calls add up."""
    imitated = []

    def imitate(*systems):
        imitated.extend(systems)
        os.environ["PATH"] = f"{imitation.launchers(imitated)}:{os.environ['PATH']}"

    return imitate


@pytest.fixture
def spawn(isolation):
    """Start a process in its own session, with binary pipes for stdout and stderr.

    It is killed when the test ends; its descendants count as left behind.
    """
    from tests.support.helpers import start

    with ExitStack() as cleanup:

        def spawn(*argv, **options):
            process = cleanup.enter_context(start(*argv, **options))
            cleanup.callback(process.kill)
            return process

        yield spawn


@pytest.fixture
def container():
    """The words that run a command as process 1 of a pid namespace."""
    from tests.support.helpers import need, run

    words = (need("unshare"), "-rpf", "--mount-proc", "--kill-child")
    if run(*words, "true").returncode:
        pytest.skip("pid namespaces are not available")
    return words
