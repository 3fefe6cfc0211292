"""A job's id, which is also the name of its log.

A single job is `,TIME.PID`, a list `,TIME.list`, and one of its lines `,TIME-NUMBER.line`, where
nothing could pass for a pid. TIME is epoch milliseconds in 11 hex digits, so names sort by time.
"""

LAST_MILLISECOND = 16**11 - 1
LIST = "list"
_LINE = ".line"


def of(milliseconds: int, ending: object) -> str:
    return f",{milliseconds:011x}.{ending}"


def of_line(list_id: str, number: int) -> str:
    return f"{list_id[:12]}-{number:06}{_LINE}"


def is_id(text: str) -> bool:
    if text[:1] != "," or text[1:12].strip("0123456789abcdef") or not text.isascii():
        return False
    if text[12:13] == "-":
        return text.endswith(_LINE) and text[13 : -len(_LINE)].isdigit()
    return text[12:13] == "." and (text[13:].isdigit() or text[13:] == LIST)


def is_list(name: str) -> bool:
    return name[12:] == f".{LIST}"


def split(job_id: str) -> tuple[str, int]:
    """The name of the job's record, and its number there. Ids sort by this."""
    if job_id.endswith(_LINE) and is_id(job_id):
        return f"{job_id[:12]}.{LIST}", int(job_id[13 : -len(_LINE)])
    return job_id, 1


def record_of(job_id: str) -> str:
    """The name of the job's record: its list's id for a line, or else its own."""
    name, _number = split(job_id)
    return name


def number_of(job_id: str) -> int:
    """The job's number in its record, from 1."""
    _name, number = split(job_id)
    return number


def milliseconds(job_id: str) -> int:
    return int(job_id[1:12], 16) if is_id(job_id) else 0


def pid(job_id: str) -> int:
    """A single job's process, or 0. Once the job is over, a stranger may have that pid."""
    return int(job_id[13:]) if is_id(job_id) and job_id[13:].isdigit() else 0
