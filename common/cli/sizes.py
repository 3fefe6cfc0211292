"""Sizes in bytes, as people type them. K, M, G and T are powers of 1024."""

KIB = 1024
MIB = 1024 * KIB


def parse(text: str) -> int:
    """Read a size of at least one byte, such as 4096, 64K, 1.5G or 256MiB."""
    number, scale = text.strip().lower().removesuffix("b"), 1
    for power, letter in enumerate("kmgt", 1):
        if number.endswith((letter, letter + "i")):
            number, scale = number.removesuffix("i")[:-1], KIB**power
            break
    whole, point, fraction = number.rstrip().partition(".")
    is_number = whole.isdecimal() and len(whole) <= 15 and (fraction.isdecimal() or not point)
    if not is_number or not (size := int(float(number) * scale)):
        raise ValueError("expected a size like 4096, 64K or 256MiB")
    return size
