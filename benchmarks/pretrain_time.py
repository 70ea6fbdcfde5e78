"""Fits the time model that ships: `python -m benchmarks.pretrain_time`."""

from benchmarks.tpu_programs import sources
from tpugraphs.timing import fitting
from tpugraphs.timing.model import PRETRAINED, TimeModel

if __name__ == "__main__":
    workloads = [workload for own in sources().values() for workload in own]
    model = TimeModel(fitting.fitted(workloads, fitting.Training(progress=True)))
    model.save(PRETRAINED, overwrite=True)
    print(model)
