"""Hollow arrays, which are true `jax.Array`s that hold made-up zeros and take no memory.

Every shard of a hollow array is a view of one mapping of pages that are never touched. An array's
first shard starts at an address of its own. So the array is recognised by that address, even after
JAX has wrapped its buffers in a new object, or NumPy has taken a view of them.

`install` changes JAX for good, so this module is only for the process that runs a user's script.
"""

import itertools
import mmap
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from math import prod
from typing import Any

import jax
import numpy as np
from jax._src import array as jax_array, core, sharding_impls
from jax._src.interpreters import pxla
from jaxlib import _jax, xla_client

_MAPPED_BYTES = 1 << 42  # No array is larger. These are addresses, and never memory.
_ALIGNMENT = 64  # The CPU's client copies an array unless it starts at a multiple of this.
# An array is small if it has at most so many elements, and its copies on all devices so many.
_MOST_SMALL_ELEMENTS = 1 << 16
_MOST_SMALL_ELEMENTS_IN_ALL = 1 << 18
_REMEMBERED = "_tpugraphs_allocation"

_ArrayImpl: Any = jax_array.ArrayImpl
_put = xla_client.batched_device_put
_pages = mmap.mmap(-1, _MAPPED_BYTES, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, mmap.PROT_READ)
_zeros = np.frombuffer(_pages, np.uint8)
_numbers = itertools.count(1)


@dataclass(eq=False)
class Allocation:
    """The memory that a hollow array would take on real devices.

    Attributes:
        counted_bytes: the size of its part on the device that the `Ledger` is kept for.
        maker: whatever the caller of `hollow` gave, to know later where the array came from.
    """

    counted_bytes: int = 0
    maker: Any = None


class Ledger:
    """Counts the memory that hollow arrays would take on JAX's first device.

    That device has the most, since it also gets every array for which no place is given.

    Attributes:
        peak_bytes: the most that they have taken at once so far.
    """

    def __init__(self) -> None:
        self.peak_bytes = 0
        self._alive_bytes = 0
        self._by_number: dict[int, Allocation] = {}

    @property
    def alive_bytes(self) -> int:
        """What the arrays that are still alive take."""
        _jax.collect_garbage()  # jaxlib lets go of a dead buffer's view only now and then.
        return self._alive_bytes

    def add(self, number: int, allocation: Allocation, view: np.ndarray) -> None:
        """Counts an allocation for as long as a buffer holds its view."""
        self.peak_bytes = max(self.peak_bytes, self.alive_bytes + allocation.counted_bytes)
        self._alive_bytes += allocation.counted_bytes
        self._by_number[number] = allocation
        weakref.finalize(view, self._remove, number)

    def at(self, offset: int) -> Allocation:
        """Returns the allocation whose first shard starts at an offset of the mapping."""
        return self._by_number.get(offset // _ALIGNMENT, _PART_OF_ANOTHER)

    def _remove(self, number: int) -> None:
        self._alive_bytes -= self._by_number.pop(number).counted_bytes


_PART_OF_ANOTHER = Allocation()
LEDGER = Ledger()


def is_small(elements: int, devices: int) -> bool:
    """Says whether an array is cheap to hold and compute, even if each device has all of it."""
    return elements <= _MOST_SMALL_ELEMENTS and elements * devices <= _MOST_SMALL_ELEMENTS_IN_ALL


def hollow(aval: Any, sharding: Any, *, committed: bool, maker: object = None) -> Any:
    """Returns a hollow array of an abstract value's shape and type, with this sharding."""
    if aval.dtype == jax.dtypes.float0:  # JAX has no device array of this type.
        return np.zeros(aval.shape, aval.dtype)
    if jax.numpy.issubdtype(aval.dtype, jax.dtypes.prng_key):
        bits_sharding = sharding_impls.physical_sharding(aval, sharding)
        bits = hollow(core.physical_aval(aval), bits_sharding, committed=committed, maker=maker)
        return jax.random.wrap_key_data(bits, impl=aval.dtype._impl)

    number = next(_numbers)
    shard_shape = sharding.shard_shape(aval.shape)
    devices = tuple(sharding._device_assignment)
    view = _view(number, shard_shape, aval.dtype)
    shards = [_shard(view, aval.dtype, devices[0], sharding.memory_kind)]
    shards += _other_shards(shard_shape, aval.dtype, devices[1:], sharding.memory_kind)
    aval = core.update_aval_with_sharding(aval, sharding)
    array = _ArrayImpl(aval, sharding, shards, committed=committed, _skip_checks=True)

    shard_bytes = prod(shard_shape) * jax.dtypes.itemsize_bits(aval.dtype) // 8
    is_on_host = str(sharding.memory_kind).endswith("_host")
    is_counted = not is_on_host and jax.devices()[0] in sharding.device_set
    allocation = Allocation(shard_bytes if is_counted else 0, maker)
    LEDGER.add(number, allocation, view)
    vars(array)[_REMEMBERED] = allocation
    return array


def allocation_of(value: object) -> Allocation | None:
    """Returns the allocation of a made-up value of any type, or None if the value is true."""
    value = _stored_array(value)
    if isinstance(value, np.ndarray):
        return _PART_OF_ANOTHER if _offset(value.ctypes.data) is not None else None
    if not isinstance(value, _ArrayImpl) or value.is_deleted():
        return None
    if _REMEMBERED not in vars(value):
        # An array keeps its shards' objects once they are asked for, so a clone is asked instead.
        offset = _offset(value.clone()._arrays[0].unsafe_buffer_pointer())
        vars(value)[_REMEMBERED] = None if offset is None else LEDGER.at(offset)
    return vars(value)[_REMEMBERED]


def maker_of(value: object) -> Any:
    """Returns the `maker` of a hollow array, or None for any other value."""
    allocation = allocation_of(value)
    return allocation.maker if allocation else None


def overwrite(reference: Any, array: Any) -> None:
    """Makes a mutable array, a `jax.Ref`, hold another array from now on."""
    stored = _stored_array(reference)
    stored._replace_with(_stored_array(array))
    vars(stored).pop(_REMEMBERED, None)


def install(on_read: Callable[[Any, str], None]) -> None:
    """Makes every large array hollow that is put on a device, and keeps hollow ones hollow.

    Args:
        on_read: is called when a made-up value is about to reach Python. It gets the array, and the
            name of the method that reads it, such as "__bool__".
    """
    vars(xla_client)["batched_device_put"] = _put_unless_large
    vars(pxla)["shard_args"] = _sharding_unless_large(pxla.shard_args)
    _ArrayImpl._value = property(_unless_hollow(_ArrayImpl._value.fget, _as_numpy))
    _ArrayImpl.delete = _unless_hollow(_ArrayImpl.delete, _delete_first_shard)
    for name in ("__bool__", "__index__", "__int__", "__float__", "item", "tolist", "__array__"):
        setattr(_ArrayImpl, name, _reporting(getattr(_ArrayImpl, name), name, on_read))


def _view(number: int, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Returns zeros of this shape that start at the address which belongs to the number."""
    # The client would copy a type of under a byte in order to pack it, so bytes stand in for one.
    stored_type = np.uint8 if jax.dtypes.itemsize_bits(dtype) < 8 and dtype != np.bool_ else dtype
    return np.ndarray(shape, stored_type, buffer=_zeros, offset=number * _ALIGNMENT)


def _offset(address: int) -> int | None:
    offset = address - _zeros.ctypes.data
    return offset if 0 <= offset < _MAPPED_BYTES else None


def _shard(view: np.ndarray, dtype: Any, device: Any, memory_kind: str | None) -> Any:
    sharding = sharding_impls.SingleDeviceSharding(device, memory_kind=memory_kind)
    aval = core.ShapedArray(view.shape, dtype)
    return _put(aval, sharding, [view], [device], True, enable_x64=True)


@cache
def _other_shards(
    shape: tuple[int, ...], dtype: Any, devices: tuple[Any, ...], memory_kind: str | None
) -> list[Any]:
    """Returns shards that all arrays of a shape share, since each buffer costs a kilobyte."""
    view = _view(0, shape, dtype)
    return [_shard(view, dtype, device, memory_kind) for device in devices]


def _stored_array(value: Any) -> Any:
    """Returns the plain array that a mutable array or an array of random keys is stored as."""
    if isinstance(value, jax.Ref):
        value = value._refs._buf
    return getattr(value, "_base_array", value)


def _must_be_hollow(values: Sequence[Any], shape: tuple[int, ...], sharding: Any) -> bool:
    """Says whether putting these values on devices would copy much, or copy made-up values."""
    copied_elements = prod(sharding.shard_shape(shape)) * sharding.num_devices
    is_large = prod(shape) > _MOST_SMALL_ELEMENTS or copied_elements > _MOST_SMALL_ELEMENTS_IN_ALL
    return is_large or any(map(allocation_of, values))


def _put_unless_large(
    aval: Any,
    sharding: Any,
    shards: Sequence[Any],
    devices: Sequence[Any],
    committed: bool = True,
    *args: Any,
    **options: Any,
) -> Any:
    if _must_be_hollow(shards, aval.shape, sharding):
        return hollow(aval, sharding, committed=committed, maker=maker_of(shards[0]))
    return _put(aval, sharding, shards, devices, committed, *args, **options)


def _sharding_unless_large(shard_args: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a `shard_args` that moves hollow arrays, and large ones, without slicing them."""

    def shard_one(sharding: Any, layout: Any, semantics: Any, value: Any, *args: Any) -> Any:
        is_array = isinstance(value, _ArrayImpl | np.ndarray) and value.dtype != jax.dtypes.float0
        if not is_array or not _must_be_hollow([value], value.shape, sharding):
            return shard_args([sharding], [layout], [semantics], [value], *args)[0]
        is_in_place = isinstance(value, _ArrayImpl) and is_placed_as(value, sharding)
        if is_in_place and semantics != xla_client.ArrayCopySemantics.ALWAYS_COPY:
            aval = core.update_aval_with_sharding(value.aval, sharding)
            return value._rewrap_with_aval_and_sharding(aval, sharding)
        aval = core.shaped_abstractify(value).update(sharding=None)
        return hollow(aval, sharding, committed=True, maker=maker_of(value))

    def shard_all(
        shardings: Any, layouts: Any, semantics: Any, values: Any, canonicalize: bool = True
    ) -> list[Any]:
        placements = zip(shardings, layouts, semantics, values, strict=True)
        return [shard_one(*placement, canonicalize) for placement in placements]

    return shard_all


def is_placed_as(array: Any, sharding: Any) -> bool:
    """Says whether an array's shards lie just where a sharding would put them."""
    return bool(array.sharding.is_equivalent_to(sharding, array.ndim))


def _unless_hollow(
    method: Callable[[Any], Any], for_hollow: Callable[[Any], Any]
) -> Callable[[Any], Any]:
    def dispatch(array: Any) -> Any:
        return (
            for_hollow(array) if allocation_of(array) and not array.is_deleted() else method(array)
        )

    return dispatch


def _as_numpy(array: Any) -> np.ndarray:
    """Returns a hollow array's zeros, which JAX would gather into newly allocated memory."""
    return np.ndarray(array.shape, array.dtype, buffer=_zeros)


def _delete_first_shard(array: Any, delete: Callable[[Any], None] = _ArrayImpl.delete) -> None:
    """Deletes a hollow array without harming the arrays that share its other shards."""
    first_shard = array.clone()._arrays[0]
    if _offset(first_shard.unsafe_buffer_pointer()):  # A shared shard has the offset 0.
        delete(first_shard)


def _reporting(
    method: Callable[..., Any], name: str, on_read: Callable[[Any, str], None]
) -> Callable[..., Any]:
    def read(array: Any, *args: Any, **options: Any) -> Any:
        if allocation_of(array):
            on_read(array, name)
        return method(array, *args, **options)

    return read
