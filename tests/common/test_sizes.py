"""The parser of sizes."""

import pytest

from runutils.common.cli import sizes


@pytest.mark.parametrize(
    ("text", "size"),
    [("1", 1), ("9b", 9), (" 64 K ", 2**16), ("256MiB", 2**28), ("1.5gb", 3 << 29), ("2Ti", 2**41)],
)
def test_a_size_is_read(text, size):
    assert sizes.parse(text) == size


@pytest.mark.parametrize(
    "text", ["", "0", "0.1", "-1", "K", "1.", ".5K", "1e3", "1KK", "1iB", "1,5M", "inf", "9" * 16]
)
def test_anything_else_is_refused(text):
    with pytest.raises(ValueError, match="expected a size"):
        sizes.parse(text)
