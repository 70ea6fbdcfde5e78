"""The protobuf messages that are read, as types, so that TensorFlow is not needed.

Only the fields in use are declared, and the runtime skips the rest. Each is annotated with its tag,
and with its wire type unless that is `int64`. Names are bytes, since they need not be UTF-8.
`messages.new` and `messages.parse` make the real messages that these classes describe.
"""

from typing import Annotated

from google.protobuf import message


class Message(message.Message):
    """Gives each class here the methods that every message has."""


class Tile(Message):
    """A block in which a TPU stores an array."""

    dimensions: Annotated[list[int], 1]


class Layout(Message):
    """The order of an array's axes in memory, its tiles, and which memory holds it."""

    minor_to_major: Annotated[list[int], 1]
    tiles: Annotated[list[Tile], 6]
    memory_space: Annotated[int, 8]


class Shape(Message):
    """An array's type and sizes. A tuple's elements stay serialised."""

    element_type: Annotated[int, 2, "int32"]
    dimensions: Annotated[list[int], 3]
    tuple_shapes: Annotated[list[bytes], 4]
    layout: Annotated[Layout, 5]


class WindowDimension(Message):
    """One axis of a convolution's or a reduction's window."""

    size: Annotated[int, 1]
    stride: Annotated[int, 2]
    padding_low: Annotated[int, 3]
    padding_high: Annotated[int, 4]
    window_dilation: Annotated[int, 5]
    base_dilation: Annotated[int, 6]
    reversal: Annotated[bool, 7]


class Window(Message):
    """The window of a convolution or a reduction."""

    dimensions: Annotated[list[WindowDimension], 1]


class ConvolutionAxes(Message):
    """Which axis of a convolution's input, kernel and output plays which part."""

    kernel_input_feature: Annotated[int, 3]
    kernel_output_feature: Annotated[int, 4]
    kernel_spatial: Annotated[list[int], 6]
    input_batch: Annotated[int, 7]
    input_feature: Annotated[int, 8]
    output_batch: Annotated[int, 9]
    output_feature: Annotated[int, 10]
    input_spatial: Annotated[list[int], 11]
    output_spatial: Annotated[list[int], 12]


class DotAxes(Message):
    """The axes that a dot sums over, and those that are its batch."""

    lhs_contracting: Annotated[list[int], 1]
    rhs_contracting: Annotated[list[int], 2]
    lhs_batch: Annotated[list[int], 3]
    rhs_batch: Annotated[list[int], 4]


class RaggedAxes(Message):
    """The axes of a dot whose rows fall into groups of unequal size."""

    dot: Annotated[DotAxes, 1]
    lhs_ragged: Annotated[list[int], 2]
    rhs_group: Annotated[list[int], 3]


class IndexingAxes(Message):
    """The dimension numbers of a gather or a scatter, which have the same form."""

    window: Annotated[list[int], 1]
    collapsed: Annotated[list[int], 2]
    indexed: Annotated[list[int], 3]
    index_vector: Annotated[int, 4]


class Slice(Message):
    """The range that a slice takes of one axis."""

    start: Annotated[int, 1]
    limit: Annotated[int, 2]
    stride: Annotated[int, 3]


class PaddingDimension(Message):
    """What a pad adds before and after one axis."""

    low: Annotated[int, 1]
    high: Annotated[int, 2]


class Padding(Message):
    """What a pad adds around an array."""

    dimensions: Annotated[list[PaddingDimension], 1]


class Metadata(Message):
    """Where in the user's program an instruction comes from."""

    op_name: Annotated[bytes, 2]
    source_file: Annotated[bytes, 3]
    source_line: Annotated[int, 4, "int32"]
    stack_frame: Annotated[int, 15, "int32"]


class Literal(Message):
    """A constant's values, if they are whole numbers."""

    preds: Annotated[list[bool], 2]
    s32s: Annotated[list[int], 4, "int32"]
    s64s: Annotated[list[int], 5]
    u32s: Annotated[list[int], 6, "uint32"]
    u64s: Annotated[list[int], 7, "uint64"]


class Sharding(Message):
    """Into how many parts each axis is split."""

    tiles: Annotated[list[int], 3]


class Reuse(Message):
    """The operand over which a custom call writes a result."""

    operand: Annotated[int, 2]


class Precision(Message):
    """A matmul's precision for each operand, and its algorithm."""

    operands: Annotated[list[int], 1, "int32"]
    algorithm: Annotated[int, 2, "int32"]


class Payload(Message):
    """Settings that several instructions share, or their place in the module."""

    value: Annotated[bytes, 1]
    id: Annotated[int, 2]


class Group(Message):
    """The devices that take part in a collective together. XLA has four ways to say that."""

    members: Annotated[list[int], 1]


class Pair(Message):
    """One transfer of a collective permute."""

    source: Annotated[int, 1]
    target: Annotated[int, 2]


class IotaGroups(Message):
    """Groups of devices, as a range of numbers that is reshaped and transposed."""

    size: Annotated[int, 2]
    shape: Annotated[list[int], 3]
    order: Annotated[list[int], 4, "int32"]


class GroupList(Message):
    """Groups of devices, either listed or as a range."""

    groups: Annotated[list[Group], 1]
    iota: Annotated[IotaGroups, 2]


class MeshAxis(Message):
    """One axis of a mesh of devices."""

    size: Annotated[int, 2]


class MeshIota(Message):
    """A mesh's devices, as a range of numbers that is reshaped and transposed."""

    shape: Annotated[list[int], 1]
    order: Annotated[list[int], 2, "int32"]


class Mesh(Message):
    """A grid of devices."""

    axes: Annotated[list[MeshAxis], 1]
    devices: Annotated[list[int], 2]
    iota: Annotated[MeshIota, 3]


class SubAxis(Message):
    """A factor of a mesh's axis."""

    before: Annotated[int, 1]
    size: Annotated[int, 2]


class AxisReference(Message):
    """An axis of a mesh, or a factor of it."""

    index: Annotated[int, 1]
    part: Annotated[SubAxis, 2]


class MeshGroups(Message):
    """Groups of devices, as the axes of a mesh that they span."""

    mesh: Annotated[Mesh, 1]
    axes: Annotated[list[AxisReference], 2]


class Instruction(Message):
    """One op of a program, which XLA calls an `HloInstructionProto`."""

    name: Annotated[bytes, 1]
    opcode: Annotated[bytes, 2]
    shape: Annotated[Shape, 3]
    metadata: Annotated[Metadata, 7]
    literal: Annotated[bytes, 8]
    parameter_number: Annotated[int, 9]
    fusion_kind: Annotated[bytes, 11]
    tuple_index: Annotated[int, 13]
    dimensions: Annotated[list[int], 14]
    window: Annotated[Window, 15]
    convolution: Annotated[ConvolutionAxes, 16]
    slices: Annotated[list[Slice], 17]
    exponent_bits: Annotated[int, 18]
    mantissa_bits: Annotated[int, 19]
    dynamic_slice_sizes: Annotated[list[int], 20]
    padding: Annotated[Padding, 21]
    custom_call_target: Annotated[bytes, 28]
    dot: Annotated[DotAxes, 30]
    fft_length: Annotated[list[int], 32]
    gather: Annotated[IndexingAxes, 33]
    id: Annotated[int, 35]
    operand_ids: Annotated[list[int], 36]
    called_computation_ids: Annotated[list[int], 38]
    sharding: Annotated[bytes, 40]
    backend_config: Annotated[bytes, 43]
    is_host_transfer: Annotated[bool, 47]
    scatter: Annotated[IndexingAxes, 48]
    groups: Annotated[list[Group], 49]
    feature_group_count: Annotated[int, 50]
    precision: Annotated[Precision, 51]
    pairs: Annotated[list[Pair], 52]
    batch_group_count: Annotated[int, 58]
    is_stable: Annotated[bool, 60]
    direction: Annotated[bytes, 63]
    has_side_effect: Annotated[bool, 65]
    frontend_attributes: Annotated[bytes, 68]
    reused: Annotated[list[Reuse], 74]
    group_list: Annotated[GroupList, 87]
    ragged: Annotated[RaggedAxes, 90]
    iota_groups: Annotated[IotaGroups, 92]
    mesh_groups: Annotated[MeshGroups, 93]
    payload: Annotated[Payload, 99]


class Computation(Message):
    """A function within a program."""

    name: Annotated[bytes, 1]
    instructions: Annotated[list[Instruction], 2]
    id: Annotated[int, 5]
    root_id: Annotated[int, 6]


class Signature(Message):
    """The shapes of a program's arguments."""

    parameters: Annotated[list[Shape], 1]


class Sequence(Message):
    """The order in which a computation's instructions run."""

    instruction_ids: Annotated[list[int], 1]


class ScheduleEntry(Message):
    """The sequence of one computation."""

    computation_id: Annotated[int, 1]
    sequence: Annotated[Sequence, 2]


class Schedule(Message):
    """The order of a compiled program's instructions."""

    entries: Annotated[list[ScheduleEntry], 1]


class Alias(Message):
    """An argument whose memory holds a result."""

    parameter: Annotated[int, 2]


class Aliases(Message):
    """All arguments whose memory holds a result."""

    entries: Annotated[list[Alias], 1]


class Donor(Message):
    """An argument whose memory the program may reuse."""

    parameter: Annotated[int, 1]


class Donors(Message):
    """All arguments whose memory the program may reuse."""

    entries: Annotated[list[Donor], 1]


class Location(Message):
    """A line of source, with its file and function by number."""

    file: Annotated[int, 1, "int32"]
    function: Annotated[int, 2, "int32"]
    line: Annotated[int, 3, "int32"]


class Frame(Message):
    """One call on a stack of calls."""

    location: Annotated[int, 1, "int32"]
    parent: Annotated[int, 2, "int32"]


class Stacks(Message):
    """The stacks of calls that a module's instructions refer to."""

    files: Annotated[list[bytes], 1]
    functions: Annotated[list[bytes], 2]
    locations: Annotated[list[Location], 3]
    frames: Annotated[list[Frame], 4]


class HloModuleProto(Message):
    """A whole program."""

    name: Annotated[bytes, 1]
    computations: Annotated[list[Computation], 3]
    signature: Annotated[Signature, 4]
    entry_computation_id: Annotated[int, 6]
    schedule: Annotated[Schedule, 7]
    aliases: Annotated[Aliases, 8]
    parameter_shardings: Annotated[list[Sharding], 14]
    stacks: Annotated[Stacks, 17]
    donors: Annotated[Donors, 18]
    frontend_attributes: Annotated[bytes, 19]
    payloads: Annotated[list[bytes], 22]


class HloProto(Message):
    """A program as a dump or a profile wraps it."""

    module: Annotated[HloModuleProto, 1]


class TileSizes(Message):
    """A kernel's tile sizes."""

    kernel: Annotated[list[int], 1]
    output: Annotated[list[int], 2]
    input: Annotated[list[int], 3]


class TileConfig(Message):
    """A config of the dataset's tile collection."""

    sizes: Annotated[TileSizes, 1]


class TensorLayout(Message):
    """One array's layout in a config."""

    axes: Annotated[list[int], 1, "int32"]


class NodeLayouts(Message):
    """The layouts of one node's arrays in a config."""

    tensors: Annotated[list[TensorLayout], 1]


class Layouts(Message):
    """Each node's layouts. They stay serialised, so each distinct option is parsed only once."""

    nodes: Annotated[list[bytes], 1]


class LayoutConfig(Message):
    """A config of the dataset's layout collections."""

    layouts: Annotated[Layouts, 1]


class Profile(Message):
    """The time that one run took."""

    compute_time_ns: Annotated[int, 4]


class Run(Message):
    """One config of the dataset, with its time."""

    tile: Annotated[TileConfig, 1]
    layout: Annotated[LayoutConfig, 2]
    failed: Annotated[bool, 3]
    profile: Annotated[Profile, 4]
    is_default: Annotated[bool, 5]


class ModuleTuningData(Message):
    """A program of the dataset with its runs. File names have its fingerprint, with a sign."""

    module: Annotated[HloModuleProto, 1]
    fingerprint: Annotated[int, 2]
    runs: Annotated[list[Run], 3]
    configurable: Annotated[list[int], 4]


class TuningData(Message):
    """Several programs of the dataset."""

    modules: Annotated[list[ModuleTuningData], 1]


class XStat(Message):
    """A named value in a profiler's `XSpace`."""

    key: Annotated[int, 1]
    unsigned: Annotated[int, 3, "uint64"]
    signed: Annotated[int, 4]
    string: Annotated[bytes, 5]
    content: Annotated[bytes, 6]
    reference: Annotated[int, 7, "uint64"]


class XEvent(Message):
    """Something that a profiler has timed."""

    key: Annotated[int, 1]
    offset_ps: Annotated[int, 2]
    duration_ps: Annotated[int, 3]
    stats: Annotated[list[XStat], 4]


class XEvents(Message):
    """One line of a profiler's events."""

    events: Annotated[list[XEvent], 4]


class XMetadata(Message):
    """The name and the values that many events share."""

    name: Annotated[bytes, 2]
    stats: Annotated[list[XStat], 5]


class XMetadataEntry(Message):
    """An entry of the map from keys to `XMetadata`."""

    key: Annotated[int, 1]
    value: Annotated[XMetadata, 2]
