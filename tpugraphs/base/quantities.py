"""Reads numbers as people type them on a command line: `15T`, `1,000,000`, `$2.70` or `250ms`.

Each public function takes the name of a command-line `flag`, and the `text` that the user typed
for it. If the text cannot be read, it raises an `InputError` that names the flag.
"""

import re
from collections.abc import Mapping

from tpugraphs.base.errors import InputError

# A comma is accepted only as a separator of thousands. So "2,70" is refused, and not read as 270.
_NUMBER = r"(?:[1-9]\d{0,2}(?:,\d{3})+|\d+(?:_\d+)*)(?:\.\d*)?|\.\d+"
_EXPONENT = r"[eE][-+]?\d{1,3}"
_QUANTITY = re.compile(rf"(?P<number>(?:{_NUMBER})(?:{_EXPONENT})?)\s*(?P<unit>\S*)")

# Each table gives the factor for each unit that may follow a number.
_COUNT_UNITS = {
    "": 1,
    "k": 1e3,
    "thousand": 1e3,
    "m": 1e6,
    "million": 1e6,
    "b": 1e9,
    "g": 1e9,
    "billion": 1e9,
    "t": 1e12,
    "trillion": 1e12,
}
_DOLLAR_UNITS = {"": 1, "$": 1, "usd": 1}
_TIME_UNITS = {"": 1, "s": 1, "ms": 1e-3, "us": 1e-6, "µs": 1e-6, "ns": 1e-9, "min": 60}
_BITS_PER_BYTE = 8


def count(flag: str, text: str) -> float:
    """Reads a count, such as of tokens.

    >>> count("--tokens", "15T"), count("--tokens", "1,000,000"), count("--tokens", "2.5e9")
    (15000000000000.0, 1000000.0, 2500000000.0)
    """
    return _quantity(flag, text, text.lower(), _COUNT_UNITS, "15e12, 15T or 1,000,000")


def rate(flag: str, text: str) -> float:
    """Reads how many of something there are in a second.

    >>> rate("--rate", "2.5"), rate("--rate", "1k/s")
    (2.5, 1000.0)
    """
    normalised = text.strip().lower().removesuffix("/s")
    return _quantity(flag, text, normalised, _COUNT_UNITS, "20 or 1.5k")


def dollars(flag: str, text: str) -> float:
    """Reads a price.

    >>> dollars("--price", "$2.70"), dollars("--price", "2.70$")
    (2.7, 2.7)
    """
    normalised = text.strip().removeprefix("$").lower()
    return _quantity(flag, text, normalised, _DOLLAR_UNITS, "2.70 or $2.70")


def percent(flag: str, text: str) -> float:
    """Reads a percentage, on a scale of 0 to 100. The "%" may be left out.

    >>> percent("--max-slowdown", "5%"), percent("--max-slowdown", "5")
    (5.0, 5.0)
    """
    return _quantity(flag, text, text, {"": 1, "%": 1}, "5 or 5%")


def fraction(flag: str, text: str) -> float:
    """Reads a share of a whole, on a scale of 0 to 1. It may be typed as a percentage.

    >>> fraction("--memory-fraction", "50%"), fraction("--memory-fraction", ".5")
    (0.5, 0.5)
    """
    return _quantity(flag, text, text, {"": 1, "%": 0.01}, "0.9 or 90%")


def seconds(flag: str, text: str) -> float:
    """Reads a time, which is in seconds unless it names another unit.

    >>> seconds("--measured", "250 ms"), seconds("--measured", "1.8")
    (0.25, 1.8)
    """
    return _quantity(flag, text, text.lower(), _TIME_UNITS, "1.8, 1.8s or 250ms")


def bytes_per_second(flag: str, text: str) -> float:
    """Reads a bandwidth. In its unit, a lower-case "b" means bits and a capital "B" means bytes.

    >>> bytes_per_second("--network", "200Gbps"), bytes_per_second("--network", "25GB/s")
    (25000000000.0, 25000000000.0)
    """
    units: dict[str, float] = {"": 1}
    for prefix, multiple in (("M", 1e6), ("G", 1e9), ("T", 1e12)):
        for in_bytes in ("B/s", "B"):
            units[prefix + in_bytes] = multiple
        for in_bits in ("bit/s", "b/s", "bps", "bit"):
            units[prefix + in_bits] = multiple / _BITS_PER_BYTE
    return _quantity(flag, text, text, units, "200Gbps or 25GB/s")


def _quantity(
    flag: str, typed: str, normalised: str, units: Mapping[str, float], example: str
) -> float:
    """Returns the number in `normalised` times its unit's factor. An error quotes `typed`."""
    match = _QUANTITY.fullmatch(normalised.strip())
    if not match or match["unit"] not in units:
        raise InputError(f"{flag} is {typed[:40]!r}. Give a number, as in {example}.")
    return float(match["number"].replace(",", "")) * units[match["unit"]]
