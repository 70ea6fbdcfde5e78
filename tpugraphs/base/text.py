"""Formats times, sizes and users' names for people to read."""

from collections.abc import Callable, Mapping

_SIZE_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")
_SMALLEST_SHOWN_SHARE = 0.005  # Anything less would be shown as 0%.


def duration(seconds: float | None) -> str:
    """Formats a time in the unit that suits it, or as a dash for None.

    >>> duration(0.01234), duration(3.2e-6), duration(1500)
    ('12.3 ms', '3.20 µs', '1,500 s')
    """
    if seconds is None:
        return "-"
    if seconds >= 1:
        return f"{_three_digits(seconds)} s"
    if seconds >= 1e-3:
        return f"{_three_digits(seconds * 1e3)} ms"
    return f"{_three_digits(seconds * 1e6)} µs"


def size(count: float) -> str:
    """Formats a count of bytes in binary units.

    >>> size(3 * 2**29), size(12)
    ('1.50 GiB', '12 B')
    """
    log2 = max(0, int(count).bit_length() - 1)
    power = min(log2 // 10, len(_SIZE_UNITS) - 1)
    if power == 0:
        return f"{count:.0f} B"
    return f"{_three_digits(count / 1024**power)} {_SIZE_UNITS[power]}"


def amount(number: float) -> str:
    """Formats a number to three significant digits, with an exponent only if it is extreme.

    >>> amount(123456), amount(0.012345), amount(4.5e12)
    ('123,000', '0.0123', '4.5e+12')
    """
    rounded = float(f"{number:.3g}")
    if 1e-4 <= number < 1e9:
        return f"{rounded:,.10g}"
    return f"{rounded:.3g}"


def dollars(number: float) -> str:
    """Formats a price: with cents from $1 to $100, and otherwise to three significant digits.

    >>> dollars(123456), dollars(2.5), dollars(0.01234)
    ('$123,000', '$2.50', '$0.0123')
    """
    return f"${number:.2f}" if 1 <= number < 100 else f"${amount(number)}"


def interval_note(interval: tuple[float, float], written: Callable[[float], str]) -> str:
    """Formats an 80% interval, each of whose ends the function `written` formats.

    >>> interval_note((0.002, 0.003), duration)
    '80%: 2.00 ms to 3.00 ms'
    """
    low, high = interval
    return f"80%: {written(low)} to {written(high)}"


def counted(count: int, noun: str) -> str:
    """Returns the count with its noun, which takes an s unless the count is 1."""
    ending = "" if count == 1 else "s"
    return f"{count:,} {noun}{ending}"


def shares(parts: Mapping[str, float]) -> str:
    """Lists each part's share of the total, largest first, and leaves out those that round to 0.

    >>> shares({"memory": 1, "network": 0, "compute": 3})
    'compute 75%, memory 25%'
    """
    total = sum(parts.values())
    largest_first = sorted(parts, key=parts.__getitem__, reverse=True)
    shown = [name for name in largest_first if parts[name] > _SMALLEST_SHOWN_SHARE * total]
    return ", ".join(f"{name} {parts[name] / total:.0%}" for name in shown)


def _three_digits(value: float) -> str:
    """Formats a value with two decimals below 10, one below 100, and none from there on."""
    if value < 9.995:
        return f"{value:,.2f}"
    if value < 99.95:
        return f"{value:,.1f}"
    return f"{value:,.0f}"


def printable(text: str) -> str:
    r"""Spells out the characters that a terminal would obey or could not encode.

    >>> print(printable("été\x1b[2J"))
    été\x1b[2J
    """
    return "".join(
        character if character.isprintable() else character.encode("unicode_escape").decode()
        for character in text
    )


def shortened(text: str, width: int = 28) -> str:
    """Cuts the middle out of a text that is longer than `width` characters.

    >>> shortened("splash_attention_kernel.py:2286", 15)
    'splash_…py:2286'
    """
    if len(text) <= width:
        return text
    half = (width - 1) // 2
    return f"{text[:half]}…{text[-half:]}"
