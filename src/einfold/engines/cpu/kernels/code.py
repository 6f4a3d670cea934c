"""Python's operators and loops on top of llvmlite's IR builder, so that a kernel reads as the code that it writes.

Python's own `for` and `if` run while the kernel is written, and so unroll and specialise it. `Code.range` and
`Code.when` run in the kernel. Addresses are plain 64-bit integers.
"""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from llvmlite import ir

INT64, INT32, VOID, POINTER = ir.IntType(64), ir.IntType(32), ir.VoidType(), ir.PointerType()


def _arithmetic(on_integers: str, on_floats: str = "", *, reflected: bool = False) -> Callable[["Value", Any], "Value"]:
    def apply(self: "Value", other: Any) -> "Value":
        operands = self.ir, self.like(other).ir
        return self.code.emit(on_floats if self.is_float else on_integers, *operands[:: -1 if reflected else 1])

    return apply


class Value:
    """A number or a vector in a register. Integers wrap and compare as signed; `//` and `>>` take them as unsigned."""

    def __init__(self, code: "Code", value: Any) -> None:
        self.code, self.ir, self.type = code, value, value.type
        self.element = getattr(value.type, "element", value.type)
        self.is_float = not isinstance(self.element, ir.IntType)

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", reflected=True)
    __truediv__, __floordiv__, __mod__ = _arithmetic("", "fdiv"), _arithmetic("udiv"), _arithmetic("urem")
    __and__, __or__, __xor__ = _arithmetic("and_"), _arithmetic("or_"), _arithmetic("xor")
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("lshr")

    def __lt__(self, other: Any) -> "Value":
        return self._compare("<", other)

    def __gt__(self, other: Any) -> "Value":
        return self._compare(">", other)

    def equals(self, other: Any) -> "Value":
        return self._compare("==", other)

    def differs(self, other: Any) -> "Value":
        return self._compare("!=", other)

    def _compare(self, operator: str, other: Any) -> "Value":
        on_floats = "fcmp_unordered" if operator == "!=" else "fcmp_ordered"
        return self.code.emit(on_floats if self.is_float else "icmp_signed", operator, self, self.like(other))

    def __neg__(self) -> "Value":
        return self.code.emit("fneg" if self.is_float else "neg", self)

    def __abs__(self) -> "Value":
        return self.code.intrinsic("fabs", self)

    def __bool__(self) -> bool:
        raise TypeError("A Value is known only when the kernel runs: use Code.when or Value.select.")

    def __len__(self) -> int:
        return int(self.type.count)

    @property
    def itemsize(self) -> int:
        """The bytes in a lane of floats."""
        return 8 if isinstance(self.element, ir.DoubleType) else 4

    def like(self, other: Any) -> "Value":
        """A Value as it is, or a Python number or list as a constant of this one's type."""
        return other if isinstance(other, Value) else self.code.constant(other, self.type)

    def cast(self, how: str, element: Any) -> "Value":
        """Apply one of LLVM's casts to each lane."""
        return self.code.emit(how, self, element if self.type is self.element else ir.VectorType(element, len(self)))

    def select(self, if_true: Any, if_false: Any) -> "Value":
        model = if_true if isinstance(if_true, Value) else if_false
        return self.code.emit("select", self, model.like(if_true), model.like(if_false))

    def at_most(self, limit: Any) -> "Value":
        return self._compare(">", limit).select(limit, self)

    def at_least(self, limit: Any) -> "Value":
        return self._compare("<", limit).select(limit, self)

    def take(self, lanes: Sequence[int], then: "Value | None" = None) -> "Value":
        """A vector of the given lanes. Those of `then` are numbered after this one's."""
        mask = ir.Constant(ir.VectorType(INT32, len(lanes)), list(lanes))
        return self.code.emit("shuffle_vector", self, self if then is None else then, mask)

    def load(self, type_: Any = INT64) -> "Value":
        return self.code.emit("load", self.pointer, align=1, typ=type_)

    def store(self, value: Any) -> None:
        self.code.builder.store(self.like(value).ir, self.pointer, align=1)

    def load_lanes(self, type_: Any, mask: "Value") -> "Value":
        """The other lanes are 0, and their memory need not exist."""
        name, zero = f"llvm.masked.load{_suffix(type_)}.p0", self.code.constant(0, type_)
        return self.code.call(name, *self._unaligned(), mask, zero, returns=type_)

    def store_lanes(self, vector: "Value", mask: "Value") -> None:
        self.code.call(f"llvm.masked.store{_suffix(vector.type)}.p0", vector, *self._unaligned(), mask)

    def _unaligned(self) -> tuple["Value", "Value"]:
        return Value(self.code, self.pointer), self.code.constant(1, INT32)

    def load_atomic(self) -> "Value":
        return self.code.emit("load_atomic", self.pointer, "seq_cst", 8, typ=INT64)

    def update_atomic(self, operation: str, operand: Any) -> "Value":
        """Returns the value that was there."""
        return self.code.emit("atomic_rmw", operation, self.pointer, self.like(operand), "seq_cst")

    def replace_atomic(self, expected: int, new: int) -> "Value":
        """Returns whether the value was as expected."""
        pair = self.code.emit("cmpxchg", self.pointer, self.like(expected), self.like(new), "seq_cst")
        return self.code.emit("extract_value", pair, 1)

    def prefetch(self, level: int = 1) -> None:
        read, locality, data = (self.code.constant(number, INT32) for number in (0, 4 - level, 1))
        self.code.call("llvm.prefetch.p0", Value(self.code, self.pointer), read, locality, data)

    @property
    def pointer(self) -> Any:
        return self.code.builder.inttoptr(self.ir, POINTER)


class Variable:
    """A Value that changes in a loop or a branch."""

    def __init__(self, initial: Value) -> None:
        self._initial, self._slot = initial, initial.code.allocate(initial.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return self._initial.code.emit("load", self._slot, typ=self._initial.type)

    @value.setter
    def value(self, value: "Value | int") -> None:
        self._initial.code.builder.store(self._initial.like(value).ir, self._slot)


class Record:
    """A ctypes structure of 64-bit integers, in the kernel's memory. Reading an attribute loads it."""

    def __init__(self, structure: type[ctypes.Structure], address: Value) -> None:
        self._structure, self.address = structure, address

    def part(self, field: str) -> "Record":
        """A field that is itself a structure."""
        types: dict[str, Any] = {name: type_ for name, type_, *_ in self._structure._fields_}
        return Record(types[field], self.at(field))

    def at(self, field: str) -> Value:
        offset: int = getattr(self._structure, field).offset
        return self.address + offset

    def __getattr__(self, field: str) -> Value:
        return self.at(field).load()

    __getitem__ = __getattr__

    def update(self, **fields: Value | int) -> None:
        for field, value in fields.items():
            self.at(field).store(value)

    def set(self, *values: Value | int) -> None:
        """Of the first fields, in order."""
        for index, value in enumerate(values):
            (self.address + 8 * index).store(value)


class Code:
    """A function being written, whose arguments are all 64-bit integers."""

    def __init__(self, module: Any, name: str, argument_count: int) -> None:
        self.module = module
        function = ir.Function(module, ir.FunctionType(VOID, [INT64] * argument_count), name)
        function.attributes.add("nounwind")
        self._entry, self._exit = function.append_basic_block(), function.append_basic_block()
        ir.IRBuilder(self._exit).ret_void()
        self.builder = ir.IRBuilder(function.append_basic_block())
        ir.IRBuilder(self._entry).branch(self.builder.block)
        self.arguments = [Value(self, argument) for argument in function.args]

    def leave(self) -> None:
        """Return. It ends every function, and may end a `when`."""
        self.builder.branch(self._exit)

    def emit(self, instruction: str, *operands: Any, **options: Any) -> Value:
        raw = (operand.ir if isinstance(operand, Value) else operand for operand in operands)
        return Value(self, getattr(self.builder, instruction)(*raw, **options))

    def constant(self, number: Any, type_: Any = INT64) -> Value:
        if isinstance(type_, ir.VectorType) and not isinstance(number, list):
            number = [number] * type_.count
        return Value(self, ir.Constant(type_, number))

    def allocate(self, type_: Any) -> Any:
        builder = ir.IRBuilder()
        builder.position_at_start(self._entry)
        slot = builder.alloca(type_)
        slot.type = POINTER
        return slot

    def call(self, function: str | Value, *arguments: Value, returns: Any = VOID) -> Value:
        """Call a function by its name, or one that returns nothing by its address."""
        signature = ir.FunctionType(returns, [argument.type for argument in arguments])
        if isinstance(function, Value):
            callee = self.builder.inttoptr(function.ir, signature.as_pointer())
        else:
            callee = self.module.globals.get(function) or ir.Function(self.module, signature, function)
        return self.emit("call", callee, [argument.ir for argument in arguments])

    def intrinsic(self, name: str, *vectors: Value, returns: Any = None) -> Value:
        types = ([returns] if returns else []) + [vectors[0].type]
        return self.call(f"llvm.{name}{''.join(map(_suffix, types))}", *vectors, returns=types[0])

    def when(self, condition: Value) -> AbstractContextManager[None]:
        branch: AbstractContextManager[None] = self.builder.if_then(condition.ir)
        return branch

    @contextmanager
    def repeat_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        head, body, after = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(head)
        self.builder.position_at_end(head)
        self.builder.cbranch(condition().ir, body, after)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(head)
        self.builder.position_at_end(after)

    def range(self, start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
        """Python runs the loop's body once, which writes it."""
        index = Variable(start if isinstance(start, Value) else self.constant(start))
        with self.repeat_while(lambda: index.value < stop):
            yield (current := index.value)
            index.value = current + step

    def switch(self, value: Value, cases: Sequence[int]) -> Iterator[int]:
        """Python runs the loop's body for each case, and the kernel runs the one that `value` picks."""
        after = self.builder.append_basic_block()
        switch = self.builder.switch(value.ir, after)
        for case in cases:
            self.builder.position_at_end(self.builder.append_basic_block())
            switch.add_case(int(case), self.builder.block)
            yield case
            self.builder.branch(after)
        self.builder.position_at_end(after)


def _suffix(vector: Any) -> str:
    """Of an intrinsic's name."""
    return f".v{vector.count}{vector.element.intrinsic_name}"


def concatenate(vectors: Sequence[Value]) -> Value:
    """Of vectors of one length, whose number is a power of two."""
    if len(vectors) == 1:
        return vectors[0]
    low, high = concatenate(vectors[: len(vectors) // 2]), concatenate(vectors[len(vectors) // 2 :])
    return low.take(range(2 * len(low)), high)
