"""A planned call on block-sparse tensors: a list of steps, and how it is run."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from einfold.arrays import Array, Library, Operand
from einfold.core.dtypes import DType
from einfold.core.sparse.sectors import SparseEquation
from einfold.core.sparse.structure import Structure
from einfold.frontend.request import Number

from .overlap import overlapping_block
from .products import Multiply, Product, Scratch, Signature, copy_into, in_type, product_for
from .storage import Blank, Form, Listed, Packed, Storage, Windows, contiguous_spec, windows_in
from .views import Modes, SparseTensor, Target

# All that a plan depends on in a block-sparse argument: its storage's form, its modes, and its type.
Sparse = tuple[Form, Modes, DType]


class Step(NamedTuple):
    """Tensors are numbered: the call's arrays from 0, and then the steps' results."""

    equation: SparseEquation
    inputs: tuple[int, ...]  # the operands, and any C
    result: Target | None  # None is `out`


@dataclass(eq=False, repr=False)
class SparseProgram:
    library: Library
    device: str
    dtype: DType  # that the steps compute in
    result_dtype: DType
    arguments: Sequence[Sparse | Operand]  # the operands, then any c, then any out
    conjugated: tuple[int, ...]
    has_out: bool
    steps: list[Step] = field(default_factory=list)
    windows: dict[int, Structure] = field(default_factory=dict)  # the blocks to use of each dense argument
    view: tuple[int, ...] | None = None  # if the call only rearranges its operand, the modes that it gives it

    def run(
        self,
        arrays: list[SparseTensor | Array],
        alpha: Number,
        beta: Number,
        scratch: Scratch | None,
        multiply: Multiply,
    ) -> SparseTensor:
        """`arrays` are as `arguments` describes them. The list is used up."""
        if self.view is not None:
            return arrays[0].rearranged(self.view)
        dtype, last, out = self.dtype, self.steps[-1], len(arrays) - 1
        for number, structure in self.windows.items():
            arrays[number] = SparseTensor(self._wrapped(number, arrays[number], structure))
        for number in self.conjugated:
            arrays[number] = arrays[number].conj()
        target = _checked_out(arrays[out]) if self.has_out else Target(last.result.storage)  # type: ignore[union-attr]

        for step in self.steps:
            inputs = []
            for number in step.inputs:
                tensor, arrays[number] = arrays[number], None  # an intermediate is freed once it has been read
                inputs.append(tensor if tensor.storage.form.dtype is dtype else in_type(tensor, dtype, multiply))
            scalars = (alpha, beta) if step is last else (1, 0)
            arrays.append(SparseTensor(multiply(step.equation, inputs, step.result or target, *scalars, scratch)))
        result: SparseTensor = arrays[-1]
        if self.result_dtype is not dtype:
            result = in_type(result, self.result_dtype, multiply)
            if self.has_out:
                copy_into(target, result, multiply)
        if self.has_out:
            for array in arrays[out].storage.arrays if self.library.records_writes else ():
                self.library.mark_written(array)
        return result

    def _wrapped(self, number: int, array: Array, structure: Structure) -> Storage:
        operand = self._dense_operand(number)
        if operand is not self.arguments[number]:
            array = self.library.cast(array, self.dtype)
        return Windows(*windows_in(self.library, operand, structure), (array,), array)

    def _dense_operand(self, number: int) -> Operand:
        """A dense argument as the steps meet it."""
        operand: Operand = self.arguments[number]  # type: ignore[assignment]
        if operand.spec.dtype is self.dtype or (self.has_out and number == len(self.arguments) - 1):
            return operand
        return Operand(contiguous_spec(operand.spec.shape, self.dtype, self.device))

    def products(self, conjugated: Sequence[bool]) -> list[Product]:
        """Those that the steps will come to, if nothing overlaps. `conjugated` has each argument's own flag."""
        signatures: list[Signature] = []
        for number, argument in enumerate(self.arguments):
            if isinstance(argument, Operand):
                form, modes = windows_in(self.library, self._dense_operand(number), self.windows[number])[0], None
            else:
                form, modes, _ = argument
            conjugate = conjugated[number] != (number in self.conjugated)
            conjugate &= (argument.spec.dtype if isinstance(argument, Operand) else argument[2]).kind == "complex"
            if form.dtype is not self.dtype:
                form = Blank.of(Packed, self.library, self.device, self.dtype, form.layout.structure).form
            signatures.append((form, modes, conjugate))
        products = []
        for equation, inputs, result in self.steps:
            signatures.append((result.storage.form, None, False) if result else signatures[len(self.arguments) - 1])
            products.append(product_for(equation, *map(signatures.__getitem__, inputs), signatures[-1]))
        return products


def _checked_out(out: SparseTensor) -> Target:
    storage, form = out.storage, out.storage.form
    if not out.is_plain or form.conjugate or form.negative:
        raise ValueError("out is a scaled, conjugated or negated view, which cannot be written to.")
    storage.check_writeable()
    if isinstance(storage, Listed) and (key := overlapping_block(form, storage.offsets)) is not None:
        raise ValueError(f"Block {key} of out overlaps itself or another block.")
    return Target(storage, out.modes)
