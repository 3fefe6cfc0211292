"""Generated paths as a tar archive: storing them, and putting them back.

The Nth named path is the member `N`, and what it holds follows as `N/NAME`, each directory before
its contents. The archive has files, directories and links, and of each only the mode.

A cache may come from anywhere, so restoring trusts no name. A member is written only into a
directory that this restore has itself made or checked, and a link in its way is replaced, never
followed. Each file is written aside and renamed into place, so an interruption leaves no half file.
"""

import os
import stat
import tarfile
from collections.abc import Iterator

from runutils.common.process import loop
from runutils.common.state.replacement import Replacement
from runutils.common.streams import output
from runutils.memoize.cache import Unusable

_BLOCK = 1024 * 1024
# Set-user-ID and set-group-ID are left out, as the files get a new owner.
_MODE_BITS = 0o1777


def _take_signals() -> None:
    loop.wait(lambda: True)


def store(places: list[str], descriptor: int) -> int:
    """Write the archive at the descriptor's offset. Returns how many members it has."""
    count = 0
    # For each file with several names, the member that holds its contents.
    first_names: dict[tuple[int, int], str] = {}
    with (
        open(descriptor, "wb", closefd=False) as file,
        tarfile.TarFile(mode="w", fileobj=file, format=tarfile.GNU_FORMAT) as archive,
    ):
        for number, place in enumerate(places):
            for path, name in _walk(place, str(number)):
                _add(archive, path, name, first_names)
                archive.members.clear()  # type: ignore[attr-defined]  # It would keep them all.
                count += 1
                _take_signals()
    return count


def _walk(place: str, name: str) -> Iterator[tuple[str, str]]:
    pending = [(place, name)]
    while pending:
        path, name = pending.pop()
        yield path, name
        if os.path.isdir(path) and not os.path.islink(path):
            try:
                names = sorted(os.listdir(path), reverse=True)
            except OSError as error:
                raise _unreadable(path, error) from None
            pending += [(f"{path}/{each}", f"{name}/{each}") for each in names]


def _unreadable(path: str, error: OSError) -> Unusable:
    return Unusable(f"cannot read a generated path: {error.strerror}: '{path}'")


def _add(
    archive: tarfile.TarFile, path: str, name: str, first_names: dict[tuple[int, int], str]
) -> None:
    member = tarfile.TarInfo(name)
    try:
        status = os.lstat(path)
        member.mode = status.st_mode & _MODE_BITS
        if stat.S_ISDIR(status.st_mode):
            member.type = tarfile.DIRTYPE
        elif stat.S_ISLNK(status.st_mode):
            member.type, member.linkname = tarfile.SYMTYPE, os.readlink(path)
        elif not stat.S_ISREG(status.st_mode):
            raise Unusable(f"a generated path is no file, directory or link: '{path}'")
        elif (identity := (status.st_dev, status.st_ino)) in first_names:
            member.type, member.linkname = tarfile.LNKTYPE, first_names[identity]
        else:
            member.size = status.st_size
            if status.st_nlink > 1:
                first_names[identity] = name
        source = os.open(path, os.O_RDONLY) if member.isreg() else None
    except OSError as error:
        raise _unreadable(path, error) from None
    if source is None:
        archive.addfile(member)
    else:
        with open(source, "rb") as contents:
            archive.addfile(member, contents)


def restore(places: list[str], descriptor: int, start: int, count: int) -> None:
    """Put back the `count` members of the archive at that offset. Raises Unusable or OSError."""
    restorer = _Restorer(places, descriptor)
    os.lseek(descriptor, start, os.SEEK_SET)
    try:
        with (
            open(descriptor, "rb", buffering=0, closefd=False) as file,
            tarfile.TarFile(fileobj=file) as archive,
        ):
            for _ in range(count):
                # tarfile takes a damaged header for the end of the archive.
                if (member := archive.next()) is None:
                    raise Unusable("its archive ends too soon")
                archive.members.clear()  # type: ignore[attr-defined]
                restorer.put(member)
    except (tarfile.TarError, ValueError, OverflowError) as error:
        raise Unusable(f"its archive is damaged: {error}") from None
    restorer.finish()


class _Restorer:
    def __init__(self, places: list[str], archive: int) -> None:
        self._archive = archive
        self._places = {str(number): place for number, place in enumerate(places)}
        self._unrestored = set(self._places)
        # By member's name, the path and the mode of each directory that members may be put in.
        self._directories: dict[str, tuple[str, int]] = {}
        self._now: int | None = None

    def put(self, member: tarfile.TarInfo) -> None:
        path = self._path_of(member.name)
        if member.name in self._places:
            self._unrestored.discard(member.name)
            os.makedirs(os.path.dirname(path), exist_ok=True)
        if member.isdir():
            _make_directory(path)
            self._directories[member.name] = path, member.mode & _MODE_BITS
        elif member.issym() or member.islnk():
            self._put_link(member, path)
        elif member.type == tarfile.REGTYPE:
            self._put_file(member, path)
        else:
            raise Unusable(f"its archive holds a special file: '{member.name}'")
        _take_signals()

    def _path_of(self, name: str) -> str:
        if name in self._places:
            return self._places[name]
        parent, _, last = name.rpartition("/")
        if parent not in self._directories or last in ("", ".", ".."):
            raise Unusable(f"its archive names a place outside the generated paths: '{name}'")
        return f"{self._directories[parent][0]}/{last}"

    def _put_file(self, member: tarfile.TarInfo, path: str) -> None:
        with Replacement(path, 0o600) as new:
            end = member.offset_data + member.size
            for start in range(member.offset_data, end, _BLOCK):
                size = min(_BLOCK, end - start)
                if len(data := os.pread(self._archive, size, start)) < size:
                    raise Unusable("its archive ends too soon")
                output.write_at(new.descriptor, data, start - member.offset_data)
                _take_signals()
            os.fchmod(new.descriptor, member.mode & _MODE_BITS)
            self._stamp(new.descriptor)
            new.commit()

    def _put_link(self, member: tarfile.TarInfo, path: str) -> None:
        draft = f"{os.path.dirname(path)}/.runutils-{os.urandom(8).hex()}"
        if member.issym():
            os.symlink(member.linkname, draft)
        else:
            target = self._path_of(member.linkname)
            if not stat.S_ISREG(os.lstat(target).st_mode):
                raise Unusable(f"its archive has a hard link to no file: '{member.name}'")
            os.link(target, draft)
        try:
            if member.issym():
                self._stamp(draft)
            os.rename(draft, path)
        finally:
            if os.path.lexists(draft):
                os.unlink(draft)

    def _stamp(self, file: str | int) -> None:
        """Give every file one mtime: the present, by the clock of the file system."""
        follows = isinstance(file, int)
        if self._now is None:
            os.utime(file, follow_symlinks=follows)
            self._now = os.stat(file, follow_symlinks=follows).st_mtime_ns
        else:
            os.utime(file, ns=(self._now, self._now), follow_symlinks=follows)

    def finish(self) -> None:
        """Directories get their modes last, as some may not be written in."""
        for path, mode in reversed(self._directories.values()):
            if os.lstat(path).st_uid == os.geteuid():  # A container's volume may be another's.
                self._stamp(path)
                os.chmod(path, mode)
        if self._unrestored:
            raise Unusable("its archive lacks a generated path")


def _make_directory(path: str) -> None:
    """Have a real directory there that we may write in, in place of any file or link."""
    if os.path.islink(path) or os.path.isfile(path):
        os.unlink(path)
    if not os.path.isdir(path):
        os.makedirs(path, 0o700, exist_ok=True)
    elif not os.access(path, os.R_OK | os.W_OK | os.X_OK):
        os.chmod(path, 0o700)
