"""What the processes that run a script tell each other. All of it travels as JSON."""

from pydantic import BaseModel, ConfigDict


class _Message(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")


class RecordedProgram(_Message):
    """One of the programs that make up a step.

    Attributes:
        name: the name of the function that was jitted.
        module: its serialised HLO, for all devices together.
        header: the StableHLO text of its meshes, and of its arguments' attributes.
        devices: how many devices it is sharded over.
        calls: how often one step calls it.
        kept_bytes: the size of the other arrays that the script keeps on a device meanwhile.
    """

    name: str
    module: bytes
    header: str
    devices: int
    calls: int
    kept_bytes: int


class Recording(_Message):
    """What was seen of a script. It has either a `failure` or `programs`.

    Attributes:
        failure: why no step was found.
        needs_no_overlay: whether the failure came from a file that an overlay cannot copy.
        programs: those of the step, in the order of their first calls.
        has_gradient: whether any of them takes a gradient.
        argument_elements: how many numbers the arguments of the first program hold.
        batch: the type and the sizes of what seems to be the step's batch, as in "int32[8,1024]".
        initialisation_bytes: the most that the script's arrays took of a device before the step.
        memory_fraction: the share of a GPU's memory that the script's environment asks for.
        per_host_use: where the script first did something that depends on the number of hosts.
        made_up_reads: a sentence for each line that has read a made-up value.
    """

    failure: str | None = None
    needs_no_overlay: bool = False
    programs: list[RecordedProgram] = []
    has_gradient: bool = False
    argument_elements: int = 0
    batch: str | None = None
    initialisation_bytes: int = 0
    memory_fraction: str | None = None
    per_host_use: str | None = None
    made_up_reads: list[str] = []
