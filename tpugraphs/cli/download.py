"""`tpugraphs download`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from tpugraphs.cli import options
from tpugraphs.cli.output import notice, print_json, printable


def download(
    out: Annotated[
        Path, Option(metavar="DIR", envvar="TPUGRAPHS_DATA", help="Where npz/ is unpacked.")
    ],
    collections: Annotated[
        list[str] | None,
        Option("--collection", metavar="NAME", help="Such as layout:xla:default. By default, all."),
    ] = None,
    splits: Annotated[
        list[str] | None,
        Option("--split", metavar="NAME", help="train, valid or test. By default, all."),
    ] = None,
    url: Annotated[
        str | None,
        Option(
            "--url",
            "--base-url",
            metavar="URL",
            envvar="TPUGRAPHS_URL",
            help="Where the archives are. By default, Google's server.",
        ),
    ] = None,
    retries: Annotated[
        int, Option(metavar="N", min=0, help="Tries in a row that may gain nothing.")
    ] = 5,
    as_json: options.Json = False,
) -> None:
    """Download the TpuGraphs dataset, or part of it. The same command resumes."""
    from tpugraphs.data import download

    archives = []
    for archive in download.download(
        out.expanduser(), collections or [], splits or [], url or download.OFFICIAL_URL, retries
    ):
        state = "unpacked" if archive["downloaded"] else "already there"
        notice(f"{archive['archive']}: {archive['files']:,} files {state}")
        archives.append(archive)
    if as_json:
        print_json({"folder": str(out), "archives": archives})
    else:
        print(f"{sum(each['files'] for each in archives):,} files are in {printable(str(out))}.")
