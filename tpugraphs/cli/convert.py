"""`tpugraphs convert`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from tpugraphs.cli import options
from tpugraphs.cli.output import print_json, print_table
from tpugraphs.progress import tracked


def convert(
    out: Annotated[Path, Option(metavar="DIR", help="Where the .npz files are written.")],
    paths: options.Paths = None,
    collection: options.Collection = None,
    split: options.Split = None,
    skip_bad: options.SkipBad = False,
    extras: Annotated[
        bool, Option(help="Also store what the HLO says beyond the official keys.")
    ] = True,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Write protobuf records or HLO in the dataset's .npz format."""
    from tpugraphs.data import conversion
    from tpugraphs.data.loading import each_record

    given = options.records(paths, collection, split)
    walk = tracked(each_record(given, skip_bad=skip_bad), "Converting", total=len(given))
    records = (record for record, _ in walk)
    written = [
        {
            "id": record.id,
            "path": str(path),
            "kind": record.kind,
            "nodes": len(record.graph.node_feat),
            "configs": len(record.configs),
        }
        for record, path in conversion.convert(
            records, out.expanduser(), extras=extras, overwrite=overwrite
        )
    ]
    if as_json:
        print_json(written)
        return
    columns = ["path", "kind", "nodes", "configs"]
    print_table(columns, ([str(file[column]) for column in columns] for file in written))
