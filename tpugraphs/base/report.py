"""Writes an answer as one web page that stands alone, or as a part of a notebook's page."""

import base64
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from tpugraphs.base.files import SIGNATURE, StrPath, require_replaceable, write_atomically
from tpugraphs.base.sections import Code, KeyFigure, Section, Table
from tpugraphs.base.text import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# A report is passed on, and a script's arguments may hold a key, as in "hf_access_token=...".
_SECRET_NAME = r"(?:(?:access|api|auth|hf|hub|wandb)[-_]?(?:token|key)|password|secret(?:[-_]key)?)"
_SECRET = re.compile(
    rf"""(?i)({_SECRET_NAME}=|--[\w.-]{{0,40}}{_SECRET_NAME} )(?:'[^']*'|[^'\n]*(?='(?: |$))|\S+)"""
)


@dataclass(frozen=True, eq=False)
class Report:
    """An answer as a page to pass on, which the `report` method of any result returns.

    The page has the answer and its interval, the tables, the plots, the findings, and what was
    assumed. It loads nothing, and runs no script. A notebook displays it.

    Attributes:
        title: the page's heading.

    Examples:
        >>> import jax.numpy as jnp
        >>> import tpugraphs as tg
        >>> estimate = tg.estimate(jnp.tanh, jnp.ones(1024), device="tpu-v5e")
        >>> estimate.report().title
        'jit_tanh on tpu-v5e'
        >>> estimate.report().save("tanh.html")  # doctest: +SKIP
    """

    title: str
    key_figures: Sequence[KeyFigure]
    answer: Section
    details: Sequence[Section]
    instructions: Sequence[Section]
    assumed: Mapping[str, str]
    draw: Callable[[], Mapping[str, "Figure"]]  # It returns each plot, by its description.
    command: str | None = None

    def save(self, path: StrPath, *, command: str | None = None, overwrite: bool = False) -> None:
        """Writes the page as one HTML file.

        Args:
            path: the file to write.
            command: the command or the code that made the answer, which the page then shows.
            overwrite: whether to replace whatever file is there. Otherwise a file is replaced only
                if tpugraphs recognises it as a report or a plot of its own.
        """
        file = Path(path).expanduser()
        require_replaceable(file, overwrite=overwrite)
        page = _rendered("page.html", replace(self, command=command))
        write_atomically(file, page.encode())

    def _repr_html_(self) -> str:
        return _rendered("report.html", self)


def _rendered(template: str, report: Report) -> str:
    import jinja2  # Most commands write no report, and should not wait for this import.

    from tpugraphs.base.figures import rendered

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("tpugraphs.base"),
        autoescape=True,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["words"] = lambda text: re.split(r"(\s+)", _without_secrets(text))
    environment.tests["table"] = lambda block: isinstance(block, Table)
    environment.tests["code"] = lambda block: isinstance(block, Code)
    plots = {name: rendered(figure, "svg") for name, figure in report.draw().items()}
    return environment.get_template(template).render(
        report=report,
        plots={name: base64.b64encode(svg) for name, svg in plots.items()},
        signature=SIGNATURE,
        release=version("tpugraphs"),
    )


def _without_secrets(text: str) -> str:
    return _SECRET.sub(r"\1…", text)


def _shown(value: object) -> object:
    """Prepares whatever the template puts on the page, before Jinja escapes it."""
    if isinstance(value, bytes):
        return value.decode()
    if type(value) is not str:  # The result of a macro is a subclass, and is HTML already.
        return value
    return "\n".join(printable(line) for line in _without_secrets(value).split("\n"))
