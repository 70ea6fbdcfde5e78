"""Agreement between the processes of a run. With a single process, all of it costs nothing.

Every process must make the same calls in the same order, from its main thread.
"""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from numpy.typing import ArrayLike

from tpugraphs.data.arrays import AnyArray
from tpugraphs.errors import InputError
from tpugraphs.inputs.padding import bucket, pad_rows

_Result = TypeVar("_Result")
_LOST_PEER = ("gloo", "nccl", "connection", "coordination", "unavailable")


def is_first() -> bool:
    """The first process writes the model and the log."""
    return jax.process_index() == 0


def own_share(count: int) -> range:
    """This process's stretch of `count` items."""
    index, processes = jax.process_index(), jax.process_count()
    return range(count * index // processes, count * (index + 1) // processes)


def largest(integers: ArrayLike) -> AnyArray:
    """The elementwise maximum over all processes."""
    own = np.asarray(integers, np.int32)
    return own if jax.process_count() == 1 else multihost_utils.process_allgather(own).max(axis=0)


def gather(items: list[Any]) -> list[Any]:
    """The items of all processes, in order. They travel as JSON."""
    if jax.process_count() == 1:
        return items
    own = np.frombuffer(json.dumps(items).encode(), np.uint8)
    padded = pad_rows(own, bucket(max(int(largest(len(own))), 1024)), ord(" "))
    rows = multihost_utils.process_allgather(padded)
    return [item for row in rows for item in json.loads(row.tobytes())]


def require_same(value: object, name: str) -> None:
    if len(set(gather([hashlib.sha256(json.dumps(value).encode()).hexdigest()]))) > 1:
        raise InputError(f"the processes were given different {name}. Give all of them the same.")


def together(work: Callable[[], _Result]) -> _Result:
    """Does `work`. If any process meets bad input in it, all of them raise that error."""
    try:
        result = work()
    except InputError as error:
        gather([str(error)])
        raise
    if errors := gather([]):
        raise InputError(errors[0])
    return result


@contextmanager
def watching_peers() -> Iterator[None]:
    """Turns the failure of an exchange with another process into an error that says so."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        if jax.process_count() == 1 or not any(word in cause.lower() for word in _LOST_PEER):
            raise
        raise ConnectionError(
            "another process of this run has stopped. Start all of them again with --resume (in "
            f"Python, resume=True). JAX reported: {cause}"
        ) from error
