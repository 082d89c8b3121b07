"""The cubic loop of `minplus.py`, as vector code. It gives numpy's very results.

It is written for LLVM directly, which compiles it in a tenth of the time that numba takes to load.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

_VECTOR_BYTES = 64
_LOOPS, _ARRAYS = 3, 3
_INDEX = ir.IntType(64)
# Each array's address, each outer loop's length and its stride in each array, and a row's bytes.
_ARGUMENTS = _ARRAYS + _LOOPS * (1 + _ARRAYS) + 1


def can_lower(least: NDArray[Any]) -> bool:
    """Whether it has floats, in contiguous rows that each fill a vector."""
    is_long = least.size > 0 and least.shape[-1] * least.itemsize >= _VECTOR_BYTES
    return is_long and least.flags.c_contiguous and least.dtype in (np.float32, np.float64)


def lower_rows(least: NDArray[Any], scalars: NDArray[Any], rows: NDArray[Any]) -> None:
    """Do `least[at] = minimum(least[at], scalars[at] + rows[at])` for each `at`, in order.

    The arrays have four axes, of which `at` is the first three, and they broadcast. They may share
    memory.
    """
    assert least.dtype == scalars.dtype == rows.dtype
    assert rows.shape[-1] == least.shape[-1] and rows.strides[-1] == rows.itemsize
    arrays, loops = (least, scalars, rows), []
    for axis in range(_LOOPS):
        loops.append(max(each.shape[axis] for each in arrays))
        loops += [each.strides[axis] if each.shape[axis] > 1 else 0 for each in arrays]
    _, function = _compiled(least.itemsize)
    function(*(each.ctypes.data for each in arrays), *loops, least.shape[-1] * least.itemsize)


@cache
def _compiled(item_bytes: int) -> tuple[llvm.ExecutionEngine, Any]:
    """The engine owns the machine code, so it is kept too."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        features=llvm.get_host_cpu_features().flatten(), opt=1, jit=True
    )
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(str(_module(item_bytes))), machine)
    engine.finalize_object()
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * _ARGUMENTS)
    return engine, signature(engine.get_function_address("lower_rows"))


def _module(item_bytes: int) -> ir.Module:
    """The function that `lower_rows` calls."""
    module, number = ir.Module(), ir.FloatType() if item_bytes == 4 else ir.DoubleType()
    signature = ir.FunctionType(ir.VoidType(), [_INDEX] * _ARGUMENTS)
    function = ir.Function(module, signature, "lower_rows")
    code, (*arguments, row_bytes) = ir.IRBuilder(function.append_basic_block()), function.args
    outer, middle, inner = np.reshape(arguments[_ARRAYS:], (_LOOPS, -1))
    with (
        _loop(code, arguments[:_ARRAYS], *outer) as addresses,
        _loop(code, addresses, *middle) as addresses,
        _loop(code, addresses, *inner) as (least, scalars, rows),
    ):
        scalar = code.load(code.inttoptr(scalars, number.as_pointer()))
        with code.if_then(code.fcmp_ordered("<", scalar, number(np.inf))):
            _lower_row(code, least, scalar, rows, row_bytes, item_bytes)
    code.ret_void()
    return module


def _lower_row(
    code: ir.IRBuilder,
    least: ir.Value,
    scalar: ir.Value,
    row: ir.Value,
    row_bytes: ir.Value,
    item_bytes: int,
) -> None:
    """Write one row's loop. Its last vector ends with the row, and may overlap the one before."""
    lanes, step = _VECTOR_BYTES // item_bytes, _INDEX(_VECTOR_BYTES)
    vector, first_lane = ir.VectorType(scalar.type, lanes), ir.VectorType(ir.IntType(32), lanes)
    scalars = code.insert_element(vector(None), scalar, _INDEX(0))
    scalars = code.shuffle_vector(scalars, scalars, first_lane(None))

    def pointer(address: ir.Value) -> ir.Value:
        return code.inttoptr(address, vector.as_pointer())

    def lowered(*addresses: ir.Value) -> ir.Value:
        old, others = (code.load(pointer(each), align=item_bytes) for each in addresses)
        total = code.fadd(scalars, others)
        return code.select(code.fcmp_ordered("<", total, old), total, old)

    last = code.sub(row_bytes, step)
    last_vector = lowered(code.add(least, last), code.add(row, last))
    with _loop(code, [least, row], code.udiv(row_bytes, step), step, step) as (target, source):
        code.store(lowered(target, source), pointer(target), align=item_bytes)
    code.store(last_vector, pointer(code.add(least, last)), align=item_bytes)


@contextmanager
def _loop(
    code: ir.IRBuilder, starts: list[ir.Value], count: ir.Value, *strides: ir.Value
) -> Iterator[list[ir.Value]]:
    """Write a loop that runs `count` times, at least once. Each address moves on by its stride."""
    before, body = code.block, code.append_basic_block()
    code.branch(body)
    code.position_at_end(body)
    left, *addresses = values = [code.phi(_INDEX) for _ in (count, *starts)]
    yield addresses
    for value, first, step in zip(values, (count, *starts), (_INDEX(-1), *strides), strict=True):
        value.add_incoming(first, before)
        value.add_incoming(code.add(value, step), code.block)
    code.cbranch(code.icmp_signed(">", left, _INDEX(1)), body, after := code.append_basic_block())
    code.position_at_end(after)
