"""Times and sizes as people read them."""


def duration(seconds: float | None) -> str:
    """
    >>> duration(0.01234), duration(3.2e-6), duration(1500)
    ('12.3 ms', '3.20 µs', '1,500 s')
    """
    if seconds is None:
        return "-"
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{_three_digits(seconds * scale)} {unit}"


def size(count: float) -> str:
    """
    >>> size(3 * 2**29), size(12)
    ('1.50 GiB', '12 B')
    """
    power = min(4, max(0, int(count).bit_length() - 1) // 10)
    return f"{_three_digits(count / 1024**power)} {' KMGT'[power]}iB" if power else f"{count:.0f} B"


def _three_digits(value: float) -> str:
    return f"{value:,.{2 if value < 9.995 else 1 if value < 99.95 else 0}f}"
