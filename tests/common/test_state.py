"""State directories that are hostile, unwritable or damaged, as memoize meets them."""

import os
import secrets
import shutil
import stat
from pathlib import Path

import pytest

from tests.support.helpers import assert_complaint, need, outcome, run

RAN = (0, "ran\n", "")


class Visitor:
    """Us under an unused uid: no root privileges, and a /tmp/memoize-UID of our own."""

    def __init__(self):
        uid = 10**9 + secrets.randbelow(10**9)
        self.default_directory = Path(f"/tmp/memoize-{uid}")
        self.become = (need("unshare"), f"--map-user={uid}")

    def memoize(self, *options, **env):
        argv = (*self.become, "memoize", *options, "echo", "ran")
        return run(*argv, env={"XDG_RUNTIME_DIR": "", **env}, umask=0)


@pytest.fixture
def visitor():
    visitor = Visitor()
    if run(*visitor.become, "true").returncode:
        pytest.skip("user namespaces are not available")
    yield visitor
    directory = visitor.default_directory
    if directory.is_dir() and not directory.is_symlink():
        shutil.rmtree(directory)
    else:
        directory.unlink(missing_ok=True)


def assert_refused(result, directory):
    assert_complaint(result, "memoize", str(directory))
    assert result.stdout == ""


def test_default_directory_is_created_private_and_used_again(visitor):
    assert outcome(visitor.memoize()) == RAN
    assert stat.S_IMODE(visitor.default_directory.stat().st_mode) == 0o700
    assert outcome(visitor.memoize("-c")) == RAN


@pytest.mark.parametrize("exists", [True, False], ids=["live", "dangling"])
def test_default_directory_may_not_be_a_symlink(visitor, tmp_path, exists):
    target = tmp_path / "target"
    if exists:
        target.mkdir(0o700)
    visitor.default_directory.symlink_to(target)
    assert_refused(visitor.memoize(), visitor.default_directory)
    assert list(tmp_path.rglob("*")) == [target] * exists


def test_default_directory_may_not_be_a_file(visitor):
    visitor.default_directory.touch(0o600)
    assert_refused(visitor.memoize(), visitor.default_directory)


@pytest.mark.parametrize("mode", [0o770, 0o707, 0o1777], ids=oct)
def test_default_directory_may_not_be_writable_by_others(visitor, mode):
    visitor.default_directory.mkdir()
    visitor.default_directory.chmod(mode)
    assert_refused(visitor.memoize(), visitor.default_directory)
    assert os.listdir(visitor.default_directory) == []


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a directory away")
def test_default_directory_may_not_be_another_users(visitor):
    visitor.default_directory.mkdir(0o755)
    os.chown(visitor.default_directory, 1, -1)
    result = visitor.memoize()
    assert_refused(result, visitor.default_directory)
    assert "another user" in result.stderr


def test_named_directory_is_used_as_given():
    Path("shared").mkdir()
    Path("shared").chmod(0o777)
    Path("link").symlink_to("shared")
    assert outcome(run("memoize", "-d", "link", "echo", "ran")) == RAN
    assert len(list(Path("shared").glob("*.stdout"))) == 1
    assert stat.S_IMODE(Path("shared").stat().st_mode) == 0o777


def test_missing_runtime_directory_is_created(tmp_path):
    env = {"XDG_RUNTIME_DIR": str(tmp_path / "new")}
    assert outcome(run("memoize", "echo", "ran", env=env)) == RAN
    assert len(list(Path("new/memoize").glob("*.stdout"))) == 1


@pytest.mark.parametrize("directory", ["locked", "locked/below"])
def test_unwritable_directory_is_one_line_and_125(visitor, directory):
    Path("locked").mkdir(0o500)
    assert_complaint(visitor.memoize("-d", directory), "memoize", "Permission denied")


def test_read_only_cache_still_serves_hits(visitor):
    visitor.memoize("-d", "cache")
    Path("cache").chmod(0o500)
    result = visitor.memoize("-d", "cache", "-c")
    Path("cache").chmod(0o700)
    assert outcome(result) == RAN


@pytest.fixture
def entry():
    """The path of the entry for `echo ran`, with nothing there."""
    os.environ["MEMOIZE_DIR"] = "cache"
    run("memoize", "echo", "ran")
    [path] = Path("cache").glob("*.stdout")
    path.unlink()
    return path


@pytest.mark.parametrize("plant", [os.mkfifo, os.mkdir])
def test_entry_that_is_no_file_is_replaced_or_explained(entry, plant):
    plant(entry)
    result = run("memoize", "echo", "ran")
    if outcome(result) != RAN:
        assert_complaint(result, "memoize", entry.name)


def test_symlink_in_place_of_a_partial_entry_is_not_written_through(entry, tmp_path):
    Path("precious").write_text("mine\n")
    entry.with_name(f".{entry.name}.partial").symlink_to(tmp_path / "precious")
    run("memoize", "echo", "ran")
    assert Path("precious").read_text() == "mine\n"
    assert not entry.is_symlink()


def test_clear_does_not_follow_a_symlink_out_of_the_cache(entry, tmp_path):
    outside = tmp_path / "outside" / entry.name
    outside.parent.mkdir()
    outside.touch()
    Path("cache", "0" * 64).symlink_to(outside.parent)
    assert run("memoize", "-C").returncode == 0
    assert outside.exists()
