"""Seeded property tests of the pure parts."""

import _thread
import hashlib
import math
import os
from itertools import pairwise

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from runutils.common.cli import durations, exits
from runutils.common.cli.options import Arguments, Option
from runutils.common.state import keys
from runutils.prefix.lines import Lines, Template
from runutils.retry.main import backoff_delay, jittered, parse_backoff

words = st.binary(max_size=8).map(lambda data: os.fsdecode(data.replace(b"\0", b"")))

UNITS = {"ms": 0.001, "s": 1, "Secs": 1, "MIN": 60, "m": 60, "hour": 3600, "d": 86400, "w": 604800}
pairs = st.lists(
    st.tuples(st.integers(0, 9999), st.sampled_from(list(UNITS))), min_size=1, max_size=4
)


@given(pairs, st.sampled_from(["", " ", "  ", "\u00a0"]))
def test_a_duration_is_the_sum_of_its_pairs(parts, blank):
    text = blank.join(f"{tenths / 10}{blank}{unit}" for tenths, unit in parts)
    expected = sum(tenths / 10 * UNITS[unit] for tenths, unit in parts)
    assert durations.parse(text) == pytest.approx(expected)


@given(st.text("0123456789.,-+e msh\u00b2\u0663nai", max_size=10) | st.text(max_size=6))
@example("9" * 400 + "w")
def test_any_text_is_a_usable_duration_or_refused(text):
    try:
        seconds = durations.parse(text)
    except ValueError as error:
        reason = str(error)
    else:
        assert 0 <= seconds <= durations.LONGEST
        return
    assert "float" not in reason


@given(st.floats(1e-9, durations.LONGEST))
def test_a_shown_duration_reads_back(seconds):
    assert durations.parse(durations.show(seconds)) == pytest.approx(seconds, rel=0.01)


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(0, "0s"), (0.02, "20ms"), (0.9999, "1s"), (4.2, "4.2s"), (300, "5m0s"), (3661, "1h1m1s")],
)
def test_how_durations_are_shown(seconds, text):
    assert durations.show(seconds) == text


TABLE = (Option("-a --all"), Option("-b --brief"), Option("-n --name", "TEXT"))


@given(words, st.lists(words, max_size=4), st.integers(0, 4))
def test_every_spelling_gives_the_value_and_spares_the_command(value, rest, form):
    spelling = [
        ["-a", "-n", value],
        ["-an", value],
        ["--all", "--name", value],
        ["--all=true", f"--name={value}"],
        [f"-an={value}"] if value else ["-an", ""],
    ][form]
    arguments = Arguments(TABLE, [*spelling, "cmd", "-b", *rest])
    assert (arguments.has("--all"), arguments.has("--brief")) == (True, False)
    assert arguments.text("--name") == value
    assert arguments.operands == ["cmd", "-b", *rest]


@given(st.lists(st.text("-=abnlme\n", max_size=6), max_size=5))
def test_any_command_line_parses_to_its_tail_or_is_refused(line):
    try:
        operands = Arguments(TABLE, line).operands
    except exits.Failure as failure:
        status = failure.status
    else:
        assert operands == line[len(line) - len(operands) :]
        return
    assert status == exits.FAILED


@given(st.lists(words, max_size=4), st.lists(words, max_size=4))
@example(["a b"], ["a", "b"])
@example(["ab", ""], ["a", "b"])
@example([], [""])
def test_keys_are_equal_only_for_equal_fields(first, second):
    assert (keys.of_fields(first) == keys.of_fields(second)) == (first == second)


@given(words)
def test_a_label_is_named_by_its_sha256(label):
    assert keys.of_label(label) == hashlib.sha256(os.fsencode(label)).hexdigest()


def test_the_stored_key_format():
    encoded = b"\0\0\0\0\0\0\0\4echo\0\0\0\0\0\0\0\2hi"
    assert keys.of_fields(["echo", "hi"]) == hashlib.sha256(encoded).hexdigest()


shapes = st.sampled_from(["fixed", "linear", "fibonacci"]).map(parse_backoff) | st.floats(1, 1e300)
spans = st.floats(0, durations.LONGEST)


@given(st.integers(1, 10**9), spans, shapes, spans)
def test_delays_never_shrink_overflow_or_pass_the_cap(attempt, base, shape, cap):
    now, later = (backoff_delay(number, base, shape, cap) for number in (attempt, attempt + 1))
    assert math.isfinite(later)
    assert 0 <= now <= later <= (cap or durations.LONGEST)


@pytest.mark.parametrize(
    ("shape", "delays"),
    [
        ("fixed", [2, 2, 2, 2, 2]),
        ("lin", [2, 4, 6, 8, 10]),
        ("fib", [2, 2, 4, 6, 10]),
        ("3", [2, 6, 18, 30, 30]),
    ],
)
def test_backoff_shapes(shape, delays):
    assert [backoff_delay(n, 2, parse_backoff(shape), 30) for n in range(1, 6)] == delays


@given(st.floats(0, 1), st.floats(0, 1))
def test_jitter_stays_within_its_fraction(jitter, chance):
    assert abs(jittered(10, jitter, chance) - 10) <= 10 * jitter + 1e-9


pieces = st.sampled_from([b"\n", b"\n", b"\r", b"%", b"%d", b"\xff", b"\0", b"a", b"x" * 70_000])


@given(st.lists(pieces, max_size=20).map(b"".join), st.lists(st.floats(0, 1), max_size=8))
def test_prefix_ignores_chunk_boundaries(data, fractions):
    cuts = sorted({0, len(data), *(int(fraction * len(data)) for fraction in fractions)})
    with open("out", "w+b") as file:
        template = Template(b"%n%%%z%n", after=b"%|")
        sink = Lines(file.fileno(), template, _thread.allocate_lock(), interactive=False)
        for start, end in pairwise(cuts):
            sink.write(data[start:end])
        sink.end()
        file.seek(0)
        written = file.read()
    lines = data.removesuffix(b"\n").split(b"\n") if data else []
    assert written == b"".join(
        b"%d%%%%z%d%%|%s\n" % (n, n, line) for n, line in enumerate(lines, 1)
    )
