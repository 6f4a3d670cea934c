"""A route's lines in the printed plan."""

from collections.abc import Iterator

from einfold.engines.cuda.decide.box import BoxRoute
from einfold.engines.cuda.decide.direct import DirectRoute
from einfold.engines.cuda.decide.planner import Route
from einfold.engines.cuda.decide.pointwise import PointwiseRoute
from einfold.engines.cuda.decide.reduce import Reduce
from einfold.engines.cuda.decide.tiled.design import swap_if
from einfold.engines.cuda.decide.tiled.loads_and_stores import Producer
from einfold.engines.cuda.decide.tiled.routes import TiledRoute
from einfold.engines.cuda.decide.untiled import UntiledRoute


def describe(route: Route, note: str) -> Iterator[str]:
    if isinstance(route, TiledRoute):
        yield from _describe_tiled(route)
    elif isinstance(route, DirectRoute):
        yield from _describe_direct(route)
    elif isinstance(route, PointwiseRoute):
        yield from _describe_pointwise(route)
    else:
        yield from _describe_box(route) if isinstance(route, BoxRoute) else _describe_untiled(route)
    if note:
        yield note


def _describe_tiled(route: TiledRoute) -> Iterator[str]:
    design = route.design
    m, n = swap_if((design.m, design.n), design.swapped)
    k, cluster = design.k, swap_if(design.cluster, design.swapped)
    stages, copies = design.shared.stages, sum(design.packs)
    a, b = map(_describe_producer, swap_if((design.a, design.b), design.swapped))
    yield f"kernel {design.family.name}, summing in {design.family.accumulator}"
    yield f"tile {m.size}x{n.size}x{k.size} = {m} x {n} x {k}"
    yield f"cluster {cluster[0]}x{cluster[1]} | stages {stages} | {design.split} | copies {copies}"
    yield f"A: {a} | B: {b}"
    if design.family.widens:
        yield f"{'B' if design.swapped else 'A'} is widened to {design.family.b.dtype} in registers"
    if design.family.is_scaled:
        yield f"the scales along K are applied every {k.size} terms"
    if block := design.problem.dot_block:
        yield f"each {block.length} results along {block.label} are multiplied by scale_a and added up in registers"
    if design.family.diagonal:
        yield "the scale along K multiplies each term in registers"
    if design.problem.grouping:
        yield "a launch before it lists each group's tiles, on the GPU"
    if design.family.splits_operands:
        yield "redone by mma.sync in float64 if an operand has Inf, NaN, or a nonzero value outside 2^-100 to 2^60"
    if route.copy:
        yield f"D: one more copy, from the workspace ({route.copy.bytes:,} bytes)"


def _describe_producer(producer: Producer) -> str:
    load = producer.load
    kind = "TMA" if load.boxes else f"gather of {load.vector_bytes}-byte vectors"
    pieces = " as three bfloat16 pieces" if load.tile.form.planes > 1 else ""
    packed = f"packed{pieces} ({producer.packed_bytes:,} bytes), then " if producer.packing else ""
    return f"{packed}{kind}, {'K' if load.tile.k_major else 'MN'}-major"


def _describe_direct(route: DirectRoute) -> Iterator[str]:
    tiling, element = route.tiling, route.problem.a.dtype.size
    a, b = (element * rows * terms for rows, terms in swap_if(tiling.vectors, tiling.swapped))
    yield f"kernel direct, summing in {tiling.accumulator}"
    yield f"tile {'x'.join(map(str, route.choice.tile))} | warps for each tile: {route.team}"
    yield f"vector bytes: A {a}, B {b} | {route.split} | copies 0"


def _describe_pointwise(route: PointwiseRoute) -> Iterator[str]:
    results = f"{route.run} results along {route.along.label}" if route.run > 1 else "one result"
    yield f"kernel streaming, summing in {route.problem.accumulator}"
    yield f"pointwise, {results} for each thread | split-K 1 | copies 0"


def _describe_box(route: BoxRoute) -> Iterator[str]:
    tiles = zip(route.problem.kept, route.shape.tiles, strict=False)
    box = " ".join(f"{mode.label}={tile}" for mode, tile in tiles if tile > 1) or "of one result"
    vectors = ", ".join(f"{role.upper()} {copy.vector_bytes}" for role, copy in route.copies.items())
    yield f"kernel streaming, summing in {route.problem.accumulator}"
    yield f"box {box} | vector bytes: {vectors} | split-K 1 | copies 0"


def _describe_untiled(route: UntiledRoute) -> Iterator[str]:
    kernel, split, _ = route
    yield f"kernel {route.choice.family}, summing in {split.accumulator}"
    if isinstance(kernel, Reduce):
        threads = f"{kernel.lanes}x{kernel.columns}x{kernel.rows}"
        yield f"reduce by {threads} threads | vector bytes: {kernel.vector_bytes('a')} | {split} | copies 0"
    else:
        yield f"{split} | copies 0"
