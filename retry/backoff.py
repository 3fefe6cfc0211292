"""How long to sleep after an attempt."""

from common.cli.durations import LONGEST

_SHAPES = {
    "fixed": "fixed",
    "linear": "linear",
    "lin": "linear",
    "fibonacci": "fibonacci",
    "fib": "fibonacci",
}
# By this term even a nanosecond has grown past LONGEST.
_LAST_FIBONACCI = 200


def parse(text: str) -> str | float:
    """The name of a shape, or a factor."""
    word = text.strip().lower()
    if word in _SHAPES:
        return _SHAPES[word]
    return number_between(word, 1, 1e300, "fixed, linear, fibonacci, or a factor of 1 or more")


def number_between(text: str, least: float, most: float, expected: str) -> float:
    try:
        if least <= float(text) <= most:
            return float(text)
    except ValueError:
        pass
    raise ValueError(f"expected {expected}")


def delay(attempt: int, base: float, backoff: str | float, cap: float) -> float:
    """The sleep after that attempt, counted from 1, before jitter. A cap of 0 is none."""
    return min(base * _growth(attempt, backoff), cap or LONGEST)


def _growth(attempt: int, backoff: str | float) -> float:
    if not isinstance(backoff, str):
        try:
            return float(backoff ** (attempt - 1))
        except OverflowError:
            return 1e300
    if backoff == "fibonacci":
        current, following = 1, 1
        for _ in range(min(attempt, _LAST_FIBONACCI) - 1):
            current, following = following, current + following
        return current
    return attempt if backoff == "linear" else 1


def jittered(seconds: float, jitter: float, chance: float) -> float:
    """Vary the delay by that fraction either way, as `chance` runs from 0 to 1."""
    return seconds * (1 + jitter * (2 * chance - 1))
