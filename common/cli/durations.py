"""Durations as people type them (`1h30min`, `1.5 h`) and as messages show them (`5m0s`)."""

# A century: longer than any wait, and short enough for every system call.
LONGEST = 100 * 365 * 86400.0

_UNITS = {
    name: seconds
    for names, seconds in (
        ("ns", 1e-9),
        ("us \u00b5s \u03bcs", 1e-6),
        ("ms", 1e-3),
        ("s sec secs second seconds", 1.0),
        ("m min mins minute minutes", 60.0),
        ("h hr hrs hour hours", 3600.0),
        ("d day days", 86400.0),
        ("w week weeks", 604800.0),
    )
    for name in names.split()
}
_CALENDAR_UNITS = ("mo", "mon", "month", "months", "y", "yr", "yrs", "year", "years")
_DIGITS = "0123456789."
_EXPECTED = "expected a duration like 500ms, 10s or 1h30m"


def _split(text: str) -> list[str]:
    """Cut at blanks, and wherever a number meets a word."""
    spaced, was_digit = "", False
    for char in text:
        is_digit = char in _DIGITS
        spaced += char if is_digit == was_digit else f" {char}"
        was_digit = is_digit
    return spaced.split()


def parse(text: str) -> float:
    """The duration in seconds."""
    if "," in text:
        raise ValueError("use a point for fractions and no commas, as in 1.5s")
    if text.lstrip().startswith("-"):
        raise ValueError("a duration cannot be negative")
    words = _split(text.lower())
    if len(words) == 1:
        words.append("s")
    if not words or len(words) % 2:
        raise ValueError(_EXPECTED)
    total = 0.0
    for number, unit in zip(words[::2], words[1::2], strict=True):
        if not (number.isascii() and number.replace(".", "", 1).isdigit()):
            raise ValueError(_EXPECTED)
        if unit in _CALENDAR_UNITS:
            raise ValueError("months and years vary in length; use days or weeks")
        if unit not in _UNITS:
            raise ValueError(f"unknown unit '{unit}'; use ms, s, m, h, d or w")
        total += float(number) * _UNITS[unit]
    return min(total, LONGEST)


def parse_positive(text: str) -> float:
    if not (seconds := parse(text)):
        raise ValueError("it must be more than 0")
    return seconds


def show(seconds: float) -> str:
    """Three digits below a second, hundredths below a minute, and whole seconds from there on."""
    if seconds <= 0:
        return "0s"
    for unit, size in (("ns", 1e-9), ("\u00b5s", 1e-6), ("ms", 1e-3)):
        if (amount := float(f"{seconds / size:.3g}")) < 1000:
            return f"{amount:g}{unit}"
    if round(seconds, 2) < 60:
        return f"{round(seconds, 2):g}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes}m{rest}s" if hours else f"{minutes}m{rest}s"


def show_age(seconds: float) -> str:
    """As `show`, but from two days on in days and hours: `3d4h`."""
    days, hours = divmod(int(seconds // 3600), 24)
    return f"{days}d{hours}h" if days >= 2 else show(seconds)
