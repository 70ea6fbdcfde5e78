"""The parts of an answer, which a terminal and a web page each show in their own way."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Table(NamedTuple):
    """A table whose first column is text, and whose others are mostly figures.

    Attributes:
        titles: the title of each column.
        rows: the cells of each row. A row may be shorter than the titles.
        sums: how many of the last rows are sums, which a line sets apart.
        widths: by its title, the width to which a terminal shortens the cells of a column.
    """

    titles: Sequence[str]
    rows: Sequence[Sequence[str]]
    sums: int = 0
    widths: Mapping[str, int] = {}


class Code(NamedTuple):
    """Lines that are meant to be copied, and so are never wrapped."""

    text: str


# A string is a paragraph. An empty one makes a blank line in a terminal.
Block = str | Table | Code


class Section(NamedTuple):
    """Some blocks under a heading. A terminal shows a blank line in place of the heading."""

    heading: str
    blocks: Sequence[Block]


class KeyFigure(NamedTuple):
    """A figure that stands large at the top of a page, with a short note such as its interval."""

    name: str
    value: str
    note: str = ""
