"""The cubic loop of `minplus.py`, as vector code. Without NaN, it gives numpy's results.

It is written for LLVM directly, which compiles it in a tenth of the time that numba takes to load.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, reduce
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

_VECTOR_BYTES = 64
_AT_ONCE = 8  # terms that lower one row, between loading and storing it
_LOOPS, _ARRAYS = 3, 3
_INDEX = ir.IntType(64)
# Each array's address, each outer loop's length and its stride in each array, and a row's bytes.
_ARGUMENTS = _ARRAYS + _LOOPS * (1 + _ARRAYS) + 1


def can_lower(least: NDArray[Any]) -> bool:
    """Whether it has floats, in writable, contiguous rows that each fill a vector."""
    is_long = least.size > 0 and least.shape[-1] * least.itemsize >= _VECTOR_BYTES
    return is_long and least.flags.carray and least.dtype in (np.float32, np.float64)


def lower_rows(least: NDArray[Any], scalars: NDArray[Any], rows: NDArray[Any]) -> None:
    """Do `least[at] = minimum(least[at], scalars[at] + rows[at])` for each `at`, in order.

    The arrays have four axes, of which `at` is the first three, and they broadcast. They may share
    memory if `least` has a row for each step of the inner loop.
    """
    np.broadcast_shapes(least.shape, scalars.shape, rows.shape)  # the code itself checks nothing
    assert least.dtype == scalars.dtype == rows.dtype
    assert rows.shape[-1] == least.shape[-1] and rows.strides[-1] == rows.itemsize
    terms = scalars.shape[2]
    if least.shape[2] > 1 or terms < _AT_ONCE:
        _run(1, least, scalars, rows)
        return
    _run(_AT_ONCE, least, scalars, rows)
    if terms % _AT_ONCE:  # taking a term twice changes no minimum
        _run(_AT_ONCE, least, scalars[:, :, -_AT_ONCE:], rows[:, :, -_AT_ONCE:])


def _run(at_once: int, *arrays: NDArray[Any]) -> None:
    """So many steps of the inner loop share one pass over a row. It skips any remainder."""
    least, loops = arrays[0], []
    for axis, step in enumerate((1, 1, at_once)):
        loops.append(max([each.shape[axis] for each in arrays]) // step)
        loops += [each.strides[axis] if each.shape[axis] > 1 else 0 for each in arrays]
    _, function = _compiled(least.itemsize, at_once)
    function(*[each.ctypes.data for each in arrays], *loops, least.shape[-1] * least.itemsize)


@cache
def _compiled(item_bytes: int, at_once: int) -> tuple[llvm.ExecutionEngine, Any]:
    """The engine owns the machine code, so it is kept too."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        features=llvm.get_host_cpu_features().flatten(), opt=1, jit=True
    )
    module = llvm.parse_assembly(str(_module(item_bytes, at_once)))
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * _ARGUMENTS)
    return engine, signature(engine.get_function_address("lower_rows"))


def _module(item_bytes: int, at_once: int) -> ir.Module:
    """The function that `_run` calls."""
    module, number = ir.Module(), ir.FloatType() if item_bytes == 4 else ir.DoubleType()
    signature = ir.FunctionType(ir.VoidType(), [_INDEX] * _ARGUMENTS)
    function = ir.Function(module, signature, "lower_rows")
    code, (*arguments, row_bytes) = ir.IRBuilder(function.append_basic_block()), function.args
    outer, middle, (count, *strides) = np.reshape(arguments[_ARRAYS:], (_LOOPS, -1))

    def further(address: ir.Value, stride: ir.Value, steps: int) -> ir.Value:
        return code.add(address, code.mul(stride, _INDEX(steps)))

    inner = [count, *(code.mul(stride, _INDEX(at_once)) for stride in strides)]
    if at_once > 1:  # the same few terms then stay in the processor's nearest cache
        middle, inner = inner, middle
    with (
        _loop(code, arguments[:_ARRAYS], *outer) as addresses,
        _loop(code, addresses, *middle) as addresses,
        _loop(code, addresses, *inner) as (least, scalar, row),
    ):
        scalars = [
            code.load(code.inttoptr(further(scalar, strides[1], step), number.as_pointer()))
            for step in range(at_once)
        ]
        rows = [further(row, strides[2], step) for step in range(at_once)]
        with code.if_then(code.fcmp_ordered("<", _minimum(code, scalars), number(np.inf))):
            _lower_row(code, least, scalars, rows, row_bytes, item_bytes)
    code.ret_void()
    return module


def _lower_row(
    code: ir.IRBuilder,
    least: ir.Value,
    scalars: list[ir.Value],
    rows: list[ir.Value],
    row_bytes: ir.Value,
    item_bytes: int,
) -> None:
    """Write one row's loop. Its last vector ends with the row, and may overlap the one before."""
    lanes, step = _VECTOR_BYTES // item_bytes, _INDEX(_VECTOR_BYTES)
    vector, first_lane = ir.VectorType(scalars[0].type, lanes), ir.VectorType(ir.IntType(32), lanes)
    in_first_lane = [code.insert_element(vector(None), each, _INDEX(0)) for each in scalars]
    in_all_lanes = [code.shuffle_vector(each, each, first_lane(None)) for each in in_first_lane]

    def pointer(start: ir.Value, offset: ir.Value) -> ir.Value:
        return code.inttoptr(code.add(start, offset), vector.as_pointer())

    def lowered(offset: ir.Value) -> ir.Value:
        old, *others = (code.load(pointer(at, offset), align=item_bytes) for at in (least, *rows))
        return _minimum(code, [*map(code.fadd, in_all_lanes, others), old])

    last_vector = lowered(last := code.sub(row_bytes, step))
    with _loop(code, [_INDEX(0)], code.udiv(row_bytes, step), step) as (offset,):
        code.store(lowered(offset), pointer(least, offset), align=item_bytes)
    code.store(last_vector, pointer(least, last), align=item_bytes)


def _minimum(code: ir.IRBuilder, values: list[ir.Value]) -> ir.Value:
    return reduce(
        lambda one, other: code.select(code.fcmp_ordered("<", one, other), one, other), values
    )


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
