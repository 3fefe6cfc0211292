"""A job's id, which is also the name of its log: `,TIME.PID`."""

# TIME is epoch milliseconds in 11 hex digits, so ids sort by time when they are sorted as text.
LAST_MILLISECOND = 16**11 - 1
_TIME = slice(1, 12)
_PID = slice(13, None)


class JobId(str):
    """A well-formed id. It is a string, so it sorts, prints and names a file as it is.

    Use `parse` for text that may be no id, and `is_id` to filter a large directory cheaply.
    """

    __slots__ = ()

    @classmethod
    def of(cls, milliseconds: int, pid: int) -> "JobId":
        return cls(f",{milliseconds:011x}.{pid}")

    @classmethod
    def parse(cls, text: str) -> "JobId | None":
        return cls(text) if is_id(text) else None

    @property
    def milliseconds(self) -> int:
        """When the job was queued, in milliseconds since the epoch."""
        return int(self[_TIME], 16)

    @property
    def pid(self) -> int:
        """The job's process. Once the job is over, an unrelated process may have this pid."""
        return int(self[_PID])


def is_id(text: str) -> bool:
    pid = text[_PID]
    is_hex = not text[_TIME].strip("0123456789abcdef")
    return text[:1] + text[12:13] == ",." and is_hex and pid.isascii() and pid.isdigit()
