"""The results of the jobs in `jobs.py`, which trace, compile, check or time `compare`'s candidates.

A result is sent between processes as JSON, and is kept in the cache in the same form. Its keys are
the names of the fields, or their aliases. So renaming a key needs a new `FORMAT_VERSION`.
"""

from pydantic import ConfigDict, Field

from tpugraphs.base.settings import Settings
from tpugraphs.comparing.bounds import Demands

FORMAT_VERSION = 2


class _Stored(Settings):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")


class Traced(_Stored):
    """What is known of a candidate once it is traced and lowered, before anything is compiled.

    Attributes:
        program: a checksum of its lowered code, its cluster, the compiler that it will go through,
            and the local device.
        shapes: a checksum of the shapes and types of its arguments and results.
        devices: the number of devices that it is split over.
        demands: the least arithmetic, traffic and memory that one call needs on each device. The
            candidate's lower bound comes from these.
        code: if the candidate is a sharding that we proposed, the Python source that applies it.
        inputs: a checksum of its arguments' values. It is empty unless candidates are measured.
        work: how much one call gets done, in a unit such as tokens, if the function that builds the
            candidate says so.
        argument_elements: how many numbers the arrays of its arguments hold.
    """

    program: str
    shapes: str
    devices: int
    demands: Demands
    code: str | None
    inputs: str = ""
    work: float | None = None
    argument_elements: int = 0


class Compiled(_Stored):
    """The fields of a `compiler.backend.Source`, with the HLO module serialised and compressed."""

    module: bytes
    compiled_for: str | None
    devices: int | None
    peak_bytes: int | None
    mesh: tuple[int, ...] = ()
    axis_names: tuple[str, ...] = ()


class Checked(_Stored):
    """Says that a candidate ran, and that nothing was wrong with its results."""


class Timed(_Stored):
    """The measurement of one candidate.

    Attributes:
        seconds: the time of one call.
        noise: the standard error of that time, as a share of it.
        profile: two compressed files, which are the HLO module and the table of its kernels' times.
            The list is empty if no kernel ran.
    """

    seconds: float = Field(gt=0)
    noise: float
    profile: list[bytes]


class Timings(_Stored):
    """The measurements of candidates that were timed together, in the order of the request."""

    measurements: list[Timed] = Field(alias="each")


class Outcome(_Stored):
    """A job's result or the cause of its failure, and how long it took."""

    format_version: int = Field(default=FORMAT_VERSION, ge=1, le=FORMAT_VERSION)
    result: Traced | Compiled | Timings | Checked | None = None
    failure: str | None = None
    seconds: float = 0

    def encoded(self) -> bytes:
        """Returns the JSON that `model_validate_json` reads back."""
        return self.model_dump_json(by_alias=True).encode()
