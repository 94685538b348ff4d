"""What kernels need of memory and numba's arrays lack. Each is an instruction or two of LLVM's."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

LINE_BYTES = 64
_INT = ir.IntType(32)


def _pointer_at(context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(types.voidptr))

    return types.voidptr(address), generate


def _prefetch(context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = context.get_value_type(types.voidptr)
        kind = ir.FunctionType(ir.VoidType(), [pointer, _INT, _INT, _INT])
        hint = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        to_read, to_keep, of_data = map(_INT, (0, 3, 1))
        builder.call(hint, [builder.inttoptr(arguments[0], pointer), to_read, to_keep, of_data])

    return types.void(address), generate


def _stream_line(context: Any, source: Any, target: Any, start: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        given, made = (
            builder.gep(context.make_array(kind)(context, builder, array).data, arguments[2:])
            for kind, array in zip((source, target), arguments, strict=False)
        )
        count = 8 * LINE_BYTES // target.dtype.bitwidth
        line = ir.VectorType(context.get_data_type(target.dtype), count)(None)
        for item in map(_INT, range(count)):
            value = builder.load(builder.gep(given, [item]), align=1)
            value = context.cast(builder, value, source.dtype, target.dtype)
            line = builder.insert_element(line, value, item)
        store = builder.store(line, builder.bitcast(made, line.type.as_pointer()), LINE_BYTES)
        store.set_metadata("nontemporal", builder.module.add_metadata([_INT(1)]))

    return types.void(source, target, start), generate


# For `numba.carray`, so that one call can read from any number of separate arrays.
pointer_at: Any = intrinsic(_pointer_at)
# Asks for the cache line at an address, and does not wait for it. No address is wrong.
prefetch: Any = intrinsic(_prefetch)
# Fills the cache line of `target` that begins at item `start`, straight into memory.
stream_line: Any = intrinsic(_stream_line)
