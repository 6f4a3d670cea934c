"""Which type the operands meet in, which the sum is kept in, and which the result has."""

from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from einfold.core import dtypes
from einfold.core.dtypes import (
    ACCUMULATORS,
    KINDS,
    DType,
    accumulator_for,
    bool_,
    complex64,
    float32,
    float64,
    holds,
    int32,
    int64,
    is_exact,
    is_inexact,
    uint32,
    uint64,
)
from einfold.core.interop import dtype_of
from einfold.core.problem import Equation

from .call import Call
from .request import Scaling
from .scales import term_scales

_ALL = dtypes.BY_NAME.values()
_NARROWEST_FIRST = sorted(_ALL, key=lambda t: (t.kind == "complex", t.kind == "float", t.size, t != bool_))
_SINGLE_OF = {float64: float32, dtypes.complex128: complex64}


class Types(NamedTuple):
    common: DType  # operands that it does not hold are converted to it first
    accumulator: DType
    scalar: DType
    rounded: DType  # what the value is converted to on its way to the result
    result: DType

    @property
    def intermediate(self) -> DType:
        """Products keep the operands' type, as in torch, so that the next step runs on the same tensor cores."""
        return self.accumulator if dtypes.is_fp8(self.common) else self.common


class _Given(NamedTuple):
    """All of a call that its types depend on. It has no extents, so few calls have to work them out."""

    function: str
    is_contract: bool
    casting: str
    activation: str | None
    dtype: DType | None
    accumulate: DType | None
    out_dtype: DType | None
    operands: tuple[DType, ...]
    c: DType | None
    scales: tuple[DType, ...]
    out: DType | None
    scaling: Scaling
    torch_rules: bool
    sums_as_torch: bool  # whether torch's rules hold, and would widen an exact sum
    term_scales: tuple[DType, ...]  # of the Scales that have a summed label
    has_groups: bool


def promote(types: Iterable[DType], torch_rules: bool = False) -> DType:
    """The narrowest type that holds them all. In torch, integers never widen a float."""
    distinct = set(types)
    if torch_rules:
        distinct = set(filter(is_inexact, distinct)) or distinct
    return next(wide for wide in _NARROWEST_FIRST if all(holds(wide, dtype) for dtype in distinct))


def resolve_types(call: Call, equation: Equation) -> Types:
    request, operands = call.request, tuple([operand.spec.dtype for operand in call.operands])
    return _resolved(
        request.function,
        request.is_contract,
        request.casting,
        request.activation,
        None if request.dtype is None else dtype_of(request.dtype),
        None if request.accumulate is None else dtype_of(request.accumulate),
        None if request.out_dtype is None else dtype_of(request.out_dtype),
        operands,
        call.c and call.c.spec.dtype,
        tuple([x.spec.dtype for x in (call.scale_a, call.scale_b) if x]) if call.scale_a or call.scale_b else (),
        call.out and call.out.spec.dtype,
        call.scaling,
        call.torch_rules,
        call.torch_rules and not is_inexact(operands[0]) and _sums_one_operand(equation),
        tuple([getattr(call, role).spec.dtype for role in term_scales(call, equation)]) if request.scales else (),
        bool(request.groups),
    )


@lru_cache(maxsize=1024)
def _resolved(*fields: Any) -> Types:
    given = _Given(*fields)
    return _contract_types(given) if given.is_contract else _einsum_types(given)


def _einsum_types(given: _Given) -> Types:
    operands, casting = given.operands, given.casting
    if given.dtype is not None:
        common = given.dtype
    else:
        widened_by_out = (given.out,) if given.out and given.function == "einsum" else ()
        common = promote(operands + widened_by_out, given.torch_rules)
        if given.sums_as_torch and not given.out and not is_inexact(common):
            common = uint64 if common == uint64 else int64
    if given.dtype is not None or casting in ("no", "equiv"):  # a library's own promotion is safe by definition
        for index, dtype in enumerate(operands):
            _require_cast(f"Operand {index}", dtype, common, casting)
    rounded = _scaled_type(common, given)
    if given.out:
        _require_cast("The result", rounded, given.out, casting)
    result = given.out or rounded
    accumulator = accumulator_for(common)
    scalar = _scalar_type(accumulator, result, given)
    return Types(common, accumulator, scalar, result if rounded == scalar else rounded, result)


def _contract_types(given: _Given) -> Types:
    operands = given.operands
    common = promote(operands, given.torch_rules)
    accumulator = accumulator_for(common)
    if all(dtype.kind in ("int", "uint") and dtype.size == 1 for dtype in operands):
        common, accumulator = float32 if any(map(is_inexact, _factors(given))) else int32, int32
    if given.accumulate is not None:
        accumulator = _chosen_accumulator(given.accumulate, operands + given.term_scales)
    elif given.term_scales:
        accumulator = _scaled_accumulator(accumulator, given)
    if given.has_groups and accumulator == bool_:
        raise TypeError("Groups do not take a sum in bool. Pass accumulate='int32' to count the terms.")

    if given.out:
        result = given.out
        if given.out_dtype is not None and given.out_dtype != result:
            raise TypeError(f"out_dtype is {given.out_dtype}, but out is {result}.")
    elif given.out_dtype is not None:
        result = given.out_dtype
    elif (floats := list(filter(is_inexact, operands))) and all(map(dtypes.is_fp8, floats)):
        raise TypeError(
            f"Operands of {_names(operands)} need out_dtype or out, such as bfloat16, float16 or float32: "
            "an 8-bit result would lose most of the sum."
        )
    else:
        result = _scaled_type(promote([common, given.c], given.torch_rules) if given.c else common, given)

    if _scalar_type(common, result, given).kind == "complex" and result.kind != "complex":
        raise TypeError(f"The result is complex, and {result} would drop its imaginary part.")
    # A network's intermediates are as narrow as einsum's, unless the caller asks for a wider sum or result.
    is_narrow = len(operands) > 2 and common == result and is_inexact(common) and given.accumulate is None
    types = Types(
        common if is_narrow else accumulator, accumulator, _scalar_type(accumulator, result, given), result, result
    )
    if given.activation:
        _check_activation(given.activation, types)
    return types


def _scaled_accumulator(accumulator: DType, given: _Given) -> DType:
    """A scale of the terms is one more factor. 8-bit integers that meet a float need float32, as their sum does not."""
    becomes_float = is_exact(accumulator) and any(map(is_inexact, given.term_scales))
    factors = given.operands if becomes_float else (accumulator,)
    return accumulator_for(promote(factors + given.term_scales, given.torch_rules))


def _check_activation(activation: str, types: Types) -> None:
    if types.scalar.kind == "complex":
        raise TypeError(
            f"{activation} takes bool, integer and real floating-point values, but these are {types.scalar}."
        )
    if types.accumulator in (int64, uint64) and not is_inexact(types.result):
        raise TypeError(
            f"{activation} is evaluated in float64, which would round a sum in {types.accumulator} on its way to "
            f"{types.result}. It takes a floating-point result, or a sum of at most 32 bits."
        )


def _chosen_accumulator(accumulator: DType, operands: Collection[DType]) -> DType:
    supported = [wide for wide in ACCUMULATORS if all(_can_sum(wide, dtype) for dtype in operands)]
    if accumulator not in supported:
        raise TypeError(
            f"accumulate={accumulator} cannot sum {_names(operands)}. These can: {', '.join(map(str, supported))}."
        )
    return accumulator


def _can_sum(accumulator: DType, dtype: DType) -> bool:
    return holds(accumulator, dtype) or (accumulator in (float32, complex64) and dtype in (int32, uint32))


def _factors(given: _Given) -> list[DType]:
    """The types that alpha, beta, the scales and the activation bring to the sum."""
    numbers = [_SINGLE_OF.get(dtype, dtype) for dtype in _number_types(given)]  # their range is no matter for a result
    return numbers + [*given.scales] + [float32] * bool(given.activation)


def _number_types(given: _Given) -> list[DType]:
    return [dtypes.BY_NAME[name] for name in given.scaling if name]


def _scaled_type(dtype: DType, given: _Given) -> DType:
    """Like Python numbers in NumPy, the factors can raise the kind of a result, but not the width of a float."""
    if not is_inexact(dtype):
        dtype = promote([dtype, *filter(is_exact, given.scales)])
    for factor in _factors(given):
        if is_inexact(factor) and KINDS.index(factor.kind) > KINDS.index(dtype.kind):
            dtype = promote([dtype, factor, float32], given.torch_rules)
        elif dtype == bool_ and factor != bool_:
            dtype = int64
    return dtype


def _scalar_type(accumulator: DType, result: DType, given: _Given) -> DType:
    _, beta_type = given.scaling
    needs = [accumulator, *given.scales, *([given.c] if given.c and beta_type else ())]
    factors = _factors(given) + _number_types(given)
    needs += filter(is_inexact, factors) if any(map(is_inexact, needs)) else factors
    # Where the result is no more precise than float32, an integer that meets a float does not call for float64.
    is_rounded = is_inexact(result) and holds(complex64, result)
    scalar = accumulator_for(promote(needs, torch_rules=is_rounded))
    if is_inexact(scalar) and not any(map(is_inexact, [*needs, result])):
        return uint64  # it meets a signed type, and only wrapping keeps all the bits of an integer result
    return scalar


def _sums_one_operand(equation: Equation) -> bool:
    """Whether torch.einsum would call torch.sum, which makes bool and integers int64."""
    if len(equation.inputs) == 1:
        return bool(equation.summed)
    seen: set[str] = set()
    shared = set(equation.output)
    for labels in equation.varying:
        shared |= seen.intersection(labels)
        seen.update(labels)
    return bool(seen - shared)


def _require_cast(what: str, source: DType, target: DType, casting: str) -> None:
    allowed = {
        "safe": holds(target, source),
        "same_kind": KINDS.index(source.kind) <= KINDS.index(target.kind),
        "unsafe": True,
    }
    if not allowed.get(casting, source == target):
        raise TypeError(f"{what} cannot be cast from {source} to {target} under the rule {casting!r}.")


def _names(types: Iterable[DType]) -> str:
    return " and ".join(dict.fromkeys(map(str, types)))
