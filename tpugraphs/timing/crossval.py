"""A time model's errors on programs that were left out of its training."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from tpugraphs.errors import InputError, first_few
from tpugraphs.models.storage import TIME_MODEL
from tpugraphs.progress import tracked
from tpugraphs.timing import fitting, storage
from tpugraphs.timing.device_model import DeviceModel
from tpugraphs.timing.evaluation import Compared, compared
from tpugraphs.timing.workload import Workload

_MOST_LEFT_SINGLY, _FOLDS = 10, 5


def folds_of(
    workloads: Sequence[Workload],
    count: int | None = None,
    group: Callable[[str], str] = str,
    only: Sequence[str] = (),
) -> list[list[Workload]]:
    """`group` gives, from a program's name, what must not be on both sides."""
    groups = sorted({group(each.name) for each in workloads}, key=fitting.shuffled)
    count = count or (len(groups) if len(groups) <= _MOST_LEFT_SINGLY else _FOLDS)
    if not 2 <= count <= len(groups):
        raise InputError(
            f"cannot make {max(2, count)} folds of {len(groups)} programs. Give profiles of at "
            "least two programs, and from 2 folds up to their number."
        )
    if missing := [name for name in only if name not in groups]:
        raise InputError(f"{missing[0]}: no such program. There are {first_few(groups, 10)}.")
    wanted = ({*groups[fold::count]} for fold in range(count))
    return [
        [each for each in workloads if group(each.name) in names]
        for names in wanted
        if not only or names & {*only}
    ]


def left_out(
    workloads: Sequence[Workload],
    folds: Sequence[Sequence[Workload]],
    training: fitting.Training,
    out: Path | None = None,
) -> Iterator[Compared]:
    """No pretrained weights take part. `out` keeps each fold's model, so that a rerun resumes."""
    for fold in tracked(folds, "Leaving out", training.progress):
        excluded = {*fold}
        kept = [each for each in workloads if each not in excluded]
        folder = out / f"fold-{_checksum(kept, training)}" if out else None
        if folder and (folder / TIME_MODEL).exists():
            models = storage.read(folder)
        else:
            models = fitting.fitted(kept, training._replace(progress=False))
            if folder:
                storage.write(folder, models, overwrite=False)
        for workload in fold:
            device = workload.where.device
            model = fitting.model_for(models, device.name) or DeviceModel.untrained(device.platform)
            yield compared(model, workload)


def _checksum(workloads: Sequence[Workload], training: fitting.Training) -> str:
    digest = hashlib.sha256(repr((training.steps, training.seed)).encode())
    for each in workloads:
        digest.update(repr((each.name, str(each.where), each.seconds)).encode())
        digest.update(each.terms.tobytes() + each.measured.tobytes())
    return digest.hexdigest()[:16]
