"""Writes `docs/api.md` from the docstrings of the public names and from the commands' help.

    python -m docs.write_api

Griffe reads the source and parses its Google-style docstrings. The functions here turn the result
into blocks of Markdown, which the page joins with blank lines.
"""

import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

import griffe
from typer.core import TyperArgument, TyperGroup, TyperOption
from typer.main import get_command

import tpugraphs as tg
from tpugraphs import cli

PAGE = Path(__file__).with_name("api.md")
MODULES = ("layers", "losses", "metrics")  # Each of these has a section of its own.
# Each topic lists the names that are defined in these parts of the package.
TOPICS = {
    "Time and memory": ("timing", "comparing", "programs", "scripts"),
    "Serving and reports": ("serving", "base.report"),
    "Records and profiles": ("data",),
    "Ranking models": ("ranking.models", "ranking.training"),
    "Evaluation": ("ranking.evaluation", "ranking.contest"),
    "Measuring and tuning": ("tuning",),
    "Your own parts": ("ranking.features", "ranking.sharing", "losses"),
    "Errors": ("base.errors",),
}
INTRODUCTION = """\
This page lists every public name, grouped by topic, and ends with the commands. If you are new
here, start with the [README](../README.md), and come back to look things up.

`tg` stands for the package, as in `import tpugraphs as tg`. A signature gives each argument's name
and default, and the arguments after a `*` must be given by name. A class is followed by its methods
and properties in bold, and a property has no parentheses. In an example, you type what follows
`>>>` or `...`, and the other lines are what Python prints. An example that names a file needs you
to have such a file."""

Documented = griffe.Object | griffe.Alias

_STARS = {griffe.ParameterKind.var_positional: "*", griffe.ParameterKind.var_keyword: "**"}
_DOCTEST = re.compile(r"^>>>.*(\n.+)*", re.MULTILINE)  # It runs from a prompt to a blank line.
_DOCTEST_MARK = re.compile(r"[ \t]*#\s*doctest:.*$", re.MULTILINE)


def page() -> str:
    """Returns the whole page."""
    package = griffe.load("tpugraphs", search_paths=[PAGE.parents[1]])
    blocks = [
        "# API",
        "<!-- Written by `make docs` from the docstrings: edit those. -->",
        INTRODUCTION,
        *docstring_blocks(package),
    ]
    names = [name for name in tg.__all__ if name not in MODULES]
    for title, parts in TOPICS.items():
        blocks.append(f"## {title}")
        for name in names:
            defined_at = package[name].canonical_path.removeprefix("tpugraphs.")
            if defined_at.startswith(parts):
                blocks += entry_blocks(f"tg.{name}", package[name])
    for module in MODULES:
        blocks += [f"## tg.{module}", *docstring_blocks(package[module])]
        for name in sorted(getattr(tg, module).__all__):
            blocks += entry_blocks(f"tg.{module}.{name}", package[module][name])
    blocks += ["## Command line", *command_blocks()]
    return "\n\n".join(blocks) + "\n"


def command_blocks() -> Iterator[str]:
    """Yields a heading, the help and a list of the parameters for each command."""
    group = get_command(cli.app)
    assert isinstance(group, TyperGroup)
    for name, command in group.commands.items():
        yield f"### tpugraphs {name}"
        yield command.help or ""
        items = []
        for parameter in command.params:
            assert isinstance(parameter, TyperArgument | TyperOption)
            items.append(f"- `{_usage(parameter)}`: {parameter.help}")
        yield "\n".join(items)


def _usage(parameter: TyperArgument | TyperOption) -> str:
    """Returns a parameter's long flags and its placeholder, as in "--out FOLDER"."""
    flags = [flag for flag in parameter.opts + parameter.secondary_opts if flag.startswith("--")]
    words = ["/".join(flags), parameter.metavar]
    return " ".join(word for word in words if word)


def entry_blocks(title: str, public: Documented) -> Iterator[str]:
    """Yields the heading, the signature and the docstring of a public name, then its members'."""
    yield f"### {title}"
    if public.is_function:
        yield f"`{signature(public.name, public)}`"
    elif "__init__" in public.members and "dataclass" not in public.labels:
        yield f"`{signature(public.name, public['__init__'])}`"
    yield from docstring_blocks(public)
    if not public.is_class:
        return
    for name, member in public.members.items():
        is_public = name == "__call__" or not name.startswith("_")
        if is_public and member.docstring:
            heading = f"{public.name}.{name}"
            if member.is_function:
                heading = signature(heading, member)
            yield f"**`{heading}`**"
            yield from docstring_blocks(member)


def signature(name: str, function: Documented) -> str:
    """Returns a function's signature without its types, which the docstrings give in words."""
    assert isinstance(function, griffe.Function | griffe.Alias)
    words: list[str] = []
    for parameter in function.parameters:
        if parameter.name in ("self", "cls"):
            continue
        has_star = any(word.startswith("*") for word in words)
        if parameter.kind == griffe.ParameterKind.keyword_only and not has_star:
            words.append("*")
        if parameter.kind in _STARS:
            words.append(_STARS[parameter.kind] + parameter.name)
        elif parameter.default is None:
            words.append(parameter.name)
        else:
            words.append(f"{parameter.name}={parameter.default}")
    return f"{name}({', '.join(words)})"


def docstring_blocks(public: Documented) -> Iterator[str]:
    """Yields the Markdown of each section of a docstring."""
    if public.docstring is None:
        return
    # Without `returns_named_value`, Griffe would take all before the first colon for a type.
    sections = griffe.parse_google(
        public.docstring, warnings=False, returns_multiple_items=False, returns_named_value=True
    )
    for section in sections:
        yield _section_markdown(section)


def _section_markdown(section: griffe.DocstringSection) -> str:
    label = f"*{section.kind.value.capitalize()}:*"
    match section:
        case griffe.DocstringSectionText():
            return _fence_doctests(section.value)
        case griffe.DocstringSectionAttributes() | griffe.DocstringSectionParameters():
            bullets = [_bullet(_item_name(item), item.description) for item in section.value]
            return "\n".join([f"{label}\n", *bullets])
        case griffe.DocstringSectionRaises() | griffe.DocstringSectionWarns():
            bullets = [_bullet(str(item.annotation), item.description) for item in section.value]
            return "\n".join([f"{label}\n", *bullets])
        case griffe.DocstringSectionReturns() | griffe.DocstringSectionYields():
            (result,) = section.value
            name = f"{result.name}: " if result.name else ""
            return f"{label} {name}{result.description}"
        case griffe.DocstringSectionExamples():
            return _examples(section)
        case griffe.DocstringSectionAdmonition():  # Any other heading, such as "Note:".
            return f"*{section.title}:*\n\n{_fence_doctests(section.value.description)}"
    raise ValueError(f"The page cannot show a docstring's section of {section.kind.value}.")


def _item_name(item: griffe.DocstringNamedElement) -> str:
    """Returns an item's name or names. In "first, second:", Griffe takes the second for a type."""
    if item.name.endswith(","):
        other_names = str(item.annotation).strip("()")
        return f"{item.name} {other_names}"
    return item.name


def _bullet(name: str, description: str) -> str:
    """Returns an item of a list. Its further lines are indented, so that they stay in the item."""
    return f"- `{name}`: {textwrap.indent(description, '  ').strip()}"


def _examples(section: griffe.DocstringSectionExamples) -> str:
    """Returns the prose and the doctests of a section. Griffe has removed the doctests' marks."""
    blocks = ["*Examples:*"]
    for content, text in section.value:
        if content == griffe.DocstringSectionKind.examples:
            blocks.append(f"```pycon\n{text}\n```")
        else:
            blocks.append(text.strip())
    return "\n\n".join(blocks)


def _fence_doctests(text: str) -> str:
    """Puts each doctest in a text into a code block, without its `# doctest: ...` marks."""
    text = _DOCTEST_MARK.sub("", text)
    return _DOCTEST.sub(r"```pycon\n\g<0>\n```", text)


if __name__ == "__main__":
    PAGE.write_text(page())
