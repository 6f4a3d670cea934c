"""What a schedule's launches say about the kernels that they run. The C++ templates' names are spelled here."""

import re
from typing import NamedTuple

from einfold.core import dtypes
from einfold.core.problem import ROLES
from einfold.engines.cuda.bind.box import HEAD
from einfold.engines.cuda.bind.params import contraction_params, type_name
from einfold.engines.cuda.runtime.launch import launches_of

PACK, CONTRACTION, BOX, REDUCE, GENERAL = "Pack", "Contraction", "Box", "Reduce", "General"
DIRECT, POINTWISE = "Direct", "Pointwise"
WGMMAS = WGMMA, PROMOTING_WGMMA, WIDENING_WGMMA = "Wgmma", "PromotingWgmma", "WideningWgmma"
HALF_MMA, TF32_MMA, F64_MMA, FMA = "HalfMma", "Mma<tf32>", "Mma<double>", "Fma"
TMA = "TMA"
PIECES = "bfloat16 pieces"

UNTILED_TEMPLATES = {"direct": DIRECT, "box": BOX, "pointwise": POINTWISE, "reduce": REDUCE, "general": GENERAL}
PRODUCTS_OF_KERNEL = {"wgmma": WGMMAS, "mma.sync": (HALF_MMA, TF32_MMA, F64_MMA), "fma": (FMA,)}

_DTYPE_NAMES = {type_name(dtype): name for name, dtype in dtypes.BY_NAME.items()} | {"tf32": "tf32", "Absent": None}


class Gather(NamedTuple):
    vector_bytes: int


class Variant(NamedTuple):
    """The template arguments of a tiled kernel, or what a stock kernel reads from its parameters in their place.

    Pairs are of the caller's A and B, and types are dtypes' names.
    """

    products: str
    accumulator: str | None  # if the mainloop names them
    tile: tuple  # rows, columns and depth as the kernel has them, so after any swap
    types: tuple  # in shared memory
    majors: tuple  # "K" or "MN"
    loads: tuple  # TMA or a Gather
    scalar: str
    output_types: tuple  # of C, D and the two scales
    activation: str
    inputs: str  # how the epilogue meets C and the scales
    chunk_columns: int
    lines_are_rows: bool
    reduction: str  # within the launch
    is_stock: bool
    b_is_resident: bool  # the kernel's B. No template argument says this.


def kernels_of(schedule):
    """Each launch's instantiation, without spaces."""
    return [launch.kernel.instantiation.replace(" ", "") for launch in launches_of(schedule)]


def templates_of(schedule):
    return [_name(kernel) for kernel in kernels_of(schedule)]


def variant_of(schedule):
    return variants_of(schedule)[0]


def variants_of(schedule):
    """One for each launch of the tiled kernel. Only the first is sure to have A and B the caller's way round."""
    order = -1 if schedule.choice.swapped else 1
    launches = zip(launches_of(schedule), kernels_of(schedule), strict=True)
    return [_variant(launch, _arguments(kernel), order) for launch, kernel in launches if _name(kernel) == CONTRACTION]


def copies_of(schedule):
    """What each copying launch does: it makes PIECES, or converts between a pair of types."""
    forms = [form for form, *_ in _arguments_of_each(schedule, PACK)]
    return [PIECES if _name(form) == "Pieces" else _dtypes(_arguments(form)) for form in forms]


def untiled_accumulator_of(schedule):
    """The type that a box, a reduce kernel or the general kernel sums in."""
    return _DTYPE_NAMES[_arguments(kernels_of(schedule)[0])[2]]


def box_vector_bytes_of(schedule):
    """By tensor, as the kernel has them."""
    (launch,) = launches_of(schedule)
    vectors = HEAD.unpack_from(launch.params)[-len(ROLES) :]
    return {role: vector for role, vector in zip(ROLES, vectors, strict=False) if vector}


def reduce_vector_bytes_of(schedule):
    """Of the larger operand."""
    a, _, _, _, width, *_ = _arguments_of_each(schedule, REDUCE)[0]
    return _bytes(a, width)


def _variant(launch, arguments, order):
    scheduler, mainloop, load_a, load_b, output, inputs, chunk_columns, lines_are_rows, reduction = arguments
    first, *tiles = _arguments(mainloop)[:3]
    if _name(mainloop) == WIDENING_WGMMA:
        products, accumulator, tiles = WIDENING_WGMMA, None, [first, tiles[0]]
    elif _name(mainloop) != "WarpMainloop":
        products, accumulator = _name(mainloop), _DTYPE_NAMES[first]
    elif _name(first) == FMA:
        products, (accumulator,) = FMA, _dtypes(_arguments(first))
    else:
        products, accumulator = first, None
    is_stock, takes_either_major = lines_are_rows == "AT_RUN_TIME", _name(tiles[0]) == "EitherMajor"
    ways = is_stock, takes_either_major, (load_a != "Tma", load_b != "Tma")
    ways += scheduler != "DenseScheduler", "BlockScales" in mainloop
    params_type = contraction_params(products in WGMMAS, inputs == "Inputs::staged_c", *ways)
    params = params_type.from_buffer_copy(launch.params)
    if takes_either_major:
        majors = params.majors.a_is_k_major, params.majors.b_is_k_major
        tiles = [_arguments(tile)[not is_k_major] for tile, is_k_major in zip(tiles, majors, strict=True)]
    if reduction == "Reduction::stock":
        reduction = "stream" if "counters" in launch.places else "none"
    loads = _load(load_a, params.a), _load(load_b, params.b)
    types, sizes, depths, are_k_major = zip(*(_arguments(tile)[:4] for tile in tiles), strict=True)
    scalar, *output_types, activation = _arguments(output)
    return Variant(
        products,
        accumulator,
        (*map(int, sizes), int(depths[0])),
        _dtypes(types)[::order],
        tuple("K" if each == "true" else "MN" for each in are_k_major)[::order],
        loads[::order],
        _DTYPE_NAMES[scalar],
        _dtypes(output_types),
        activation.removeprefix("Activation::"),
        inputs.removeprefix("Inputs::"),
        int(chunk_columns),
        bool(params.layout.lines_are_rows) if is_stock else lines_are_rows == "true",
        reduction.removeprefix("Reduction::"),
        is_stock,
        bool((getattr(params, "tma", params.b) if loads[1] == TMA else params.b).resident),
    )


def _load(producer, params):
    if producer == "Tma":
        return TMA
    _, _, source, width = _arguments(producer)
    width = params.width if _name(producer) == "StockGather" else width
    return Gather(_bytes(source, width)) if width else TMA


def _bytes(cpp_type, count):
    return dtypes.BY_NAME[_DTYPE_NAMES[cpp_type]].size * int(count)


def _dtypes(cpp_types):
    return tuple(_DTYPE_NAMES[each] for each in cpp_types)


def _arguments_of_each(schedule, template):
    return [_arguments(kernel) for kernel in kernels_of(schedule) if _name(kernel) == template]


def _name(instantiation):
    return instantiation.partition("<")[0]


def _arguments(instantiation):
    arguments, depth = [""], 0
    for token in re.split("([<>,])", instantiation.partition("<")[2][:-1]):
        depth += (token == "<") - (token == ">")
        if token == "," and not depth:
            arguments.append("")
        else:
            arguments[-1] += token
    return arguments
