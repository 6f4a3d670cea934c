"""Planning ahead of the data."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from .arrays import Array, Library, Operand, Spec
from .core.config import Config
from .core.problem import SCALES, Activation
from .frontend.arguments import Groups, Scale, needs_taking_apart, take_apart
from .frontend.call import Call, converted, describe_call, name_arrays, split_host_runs, split_workspace
from .frontend.dispatch import SPARSE_ROUTES, Dispatcher, forget_warm_calls
from .frontend.fallbacks import refuse_overrides
from .frontend.host_runs import HostRuns
from .frontend.overlap import Aliasing, check_buffer, check_buffer_address
from .frontend.planner import plan_call
from .frontend.program import Program
from .frontend.request import REPORTED, Number, Request, frozen, read_conj, read_scalars, split_arguments, split_scale
from .tracing import Tracer

if TYPE_CHECKING:
    from .frontend.sparse.outline import Outline
    from .profiler.tuning import Outcome

TUNING_SECONDS = 10.0  # of the GPU's time, for each problem
_GROUPS = Request._fields.index("groups")


class _Defaults(NamedTuple):
    """What was given to `plan` and holds for every call that does not give its own."""

    alpha: Any
    beta: Any
    scale_a: Number | None
    scale_b: Number | None
    workspace: Any
    stream: Any


class Plan:
    """A contraction planned for certain shapes, strides and dtypes. `plan` makes one; print it, or call it on data."""

    def __init__(self, program: Program, defaults: _Defaults) -> None:
        self._program, self._defaults = program, defaults
        self._request = program.call.request[:_GROUPS]  # each call brings its own Groups and Scales
        self._dispatcher = Dispatcher(self._fit, Tracer(self._check_matches), only_planned=True)

    @property
    def workspace_size(self) -> int:
        """The bytes that temporaries and scratch take, exactly. It is enough for operands at any address."""
        return self._program.workspace_size

    def __call__(
        self,
        *operands: Array,
        c: Array = None,
        out: Array = None,
        alpha: complex | None = None,
        beta: complex | None = None,
        scale_a: Array | Scale | complex | None = None,
        scale_b: Array | Scale | complex | None = None,
        groups: Groups | None = None,
        workspace: Any = None,
        stream: Any = None,
    ) -> Array:
        """Run on data at any address. The numbers, `workspace` and `stream` default to those given to `plan`."""
        defaults, request, runs, rows = self._defaults, self._request, None, None
        if not (groups is scale_a is scale_b is None) and needs_taking_apart(groups, scale_a, scale_b):
            fields, (scale_a, scale_b, runs, rows) = take_apart(groups, scale_a, scale_b)
            request += fields
        return self._dispatcher.run(
            request,
            operands,
            out,
            c,
            defaults.alpha if alpha is None else alpha,
            defaults.beta if beta is None else beta,
            defaults.workspace if workspace is None else workspace,
            defaults.stream if stream is None else stream,
            defaults.scale_a if scale_a is None else scale_a,
            defaults.scale_b if scale_b is None else scale_b,
            runs,
            rows,
        )

    def tune(self, *, again: bool = False, seconds: float = TUNING_SECONDS) -> "list[Outcome]":
        """Time each step's candidates on random data, and keep the quickest, for this plan and in the tuning file.

        A step that the file already has is tuned only if `again`. `workspace_size` may change.
        """
        from .profiler.tuning import tune_program  # the one import that goes up the packages

        outcomes = tune_program(self._program, again=again, gpu_seconds=seconds)
        self._program = plan_call(self._program.call)
        forget_warm_calls()
        return outcomes

    def __str__(self) -> str:
        return str(self._program)

    def __repr__(self) -> str:
        return f"<Plan for {self._program.call.request} on {self._program.call.device}>"

    def _fit(self, call: Call) -> Program:
        """The program for actual arrays, which may differ from the planned ones in alignment, overlap and settings."""
        planned, result = self._program.call, self._program.result
        self._check_matches(call)
        call = call._replace(c=call.c or planned.c, torch_rules=planned.torch_rules)
        adds_overlap = call.out_overlaps and not planned.out_overlaps
        if call.buffer and not adds_overlap:
            call = call._replace(workspace_limit=planned.workspace_limit)  # a buffer of `workspace_size` must serve
        if call._replace(buffer=planned.buffer) == planned:
            return self._program
        if planned.out and not call.out:
            result = Spec(result.shape, result.dtype, device=call.device)
            call = call._replace(out=Operand(result))
        program = plan_call(call)
        if program.result.dtype != result.dtype:
            raise TypeError(
                f"This alpha, beta or scale makes the result {program.result.dtype}, not the planned {result.dtype}."
            )
        needs_no_more = not adds_overlap and call.workspace_limit == planned.workspace_limit
        if program.workspace_size > self.workspace_size and needs_no_more:
            return plan_call(call._replace(workspace_limit=self.workspace_size))
        return program

    def _check_matches(self, call: Call) -> None:
        planned = self._program.call
        if len(call.operands) != len(planned.operands):
            raise ValueError(f"The plan is for {len(planned.operands)} operands, not {len(call.operands)}.")
        if call.engine.kind != planned.engine.kind:
            raise ValueError(f"The plan is for {planned.device}, but the operands are on {call.device}.")
        for index, (given, expected) in enumerate(zip(call.operands, planned.operands, strict=True)):
            _require_same(f"operand {index}", given.spec, expected.spec)
        given_inputs, planned_inputs = call.epilogue_inputs, planned.epilogue_inputs
        for name, given in given_inputs.items():
            if name not in planned_inputs:
                raise ValueError(f"The plan was made without {name} as an array.")
            _require_same(name, given.spec, planned_inputs[name].spec)
        for name, expected in planned_inputs.items():
            if name not in given_inputs and name != "c":  # with a beta of 0, c may be left out
                raise ValueError(f"The plan's {name} is {expected.spec}, but no array was given.")
        _require_same_groups(call, planned)
        _require_same_scales(call.request, planned.request)
        if call.out:
            result = self._program.result
            _require_same("out", call.out.spec, Spec(result.shape, result.dtype) if self._program.is_view else result)


class SparsePlan(Plan):
    """What `plan` makes of a call with Blocks. It runs on any with the planned sections, keys and dtypes.

    `pairs`, `flops` and `bytes` are totals over the steps. `floor_seconds` is None where it is unknown.
    """

    def __init__(self, outline: "Outline", defaults: _Defaults) -> None:
        from .blocks import check_planned

        self._check = partial(check_planned, outline)
        self._outline, self._defaults, self._request = outline, defaults, outline.request[:_GROUPS]
        self._dispatcher = Dispatcher(plan_call, Tracer())
        self.pairs, self.flops, self.bytes, self.floor_seconds = outline.totals

    @property
    def workspace_size(self) -> int:
        """The bytes of the kernels' scratch. Intermediates are allocated as results are."""
        return self._outline.workspace_size

    def __call__(self, *operands: Array, c: Array = None, out: Array = None, **options: Any) -> Array:
        try:
            self._check(name_arrays(operands, (c, None, None, None, None, out)))
        except REPORTED as error:
            raise self._outline.request.explain(error, operands) from None
        return super().__call__(*operands, c=c, out=out, **options)

    def tune(self, *, again: bool = False, seconds: float = TUNING_SECONDS) -> "list[Outcome]":
        raise TypeError("A plan for block-sparse tensors has no candidates to tune.")

    def __str__(self) -> str:
        return self._outline.text

    def __repr__(self) -> str:
        return f"<Plan for {self._outline.request} on Blocks on {self._outline.device}>"


def _require_same(name: str, given: Spec, planned: Spec) -> None:
    if (given.shape, given.dtype) != (planned.shape, planned.dtype) or not given.has_strides(planned.strides):
        raise ValueError(f"The plan's {name} is {planned}, not {given}.")


def _require_same_groups(call: Call, planned: Call) -> None:
    given, expected = _groups_in_words(call), _groups_in_words(planned)
    if given != expected:
        raise ValueError(f"The plan is for {expected}, not {given}.")
    if call.runs and planned.runs:
        _require_same("sizes" if call.request.groups[2] else "ends", call.runs.spec, planned.runs.spec)
    if call.rows and planned.rows:
        _require_same("rows", call.rows.spec, planned.rows.spec)


def _groups_in_words(call: Call) -> str:
    if not call.runs:
        return "a call without groups"
    label, by, are_sizes = call.request.groups
    runs = "runs on the host" if call.runs.spec.device == "cpu" else f"{'sizes' if are_sizes else 'ends'} on the GPU"
    return f"groups of {label} by {by} with {runs}{' and with rows' * bool(call.rows)}"


def _require_same_scales(request: Request, planned: Request) -> None:
    for role, *scales in zip(SCALES, request.scales or (None, None), planned.scales or (None, None), strict=True):
        given, expected = map(_scale_in_words, scales)
        if given != expected:
            raise ValueError(f"The plan's {role} is {expected}, but this one is {given}.")


def _scale_in_words(scale: tuple[Any, Any] | None) -> str:
    if scale is None:
        return "no Scale"
    return f"a Scale with labels {''.join(scale[0])} and block {dict(sorted(scale[1]))}"


def _adopted(named: dict[str, Array | Spec]) -> tuple[Library | None, dict[str, Array]]:
    """Those that are not Specs, and their library."""
    arrays = {name: x for name, x in named.items() if not isinstance(x, Spec)}
    if not arrays:
        return None, {}
    refuse_overrides(arrays)
    library, arrays = converted(arrays)
    return library, {name: library.adopt(array) for name, array in arrays.items()}


def plan(
    subscripts: Any,
    *operands: Any,
    c: Array | Spec = None,
    out: Array | Spec = None,
    dtype: Any = None,
    order: str | None = None,
    casting: str = "safe",
    optimize: Any = True,
    precision: str | None = None,
    max_bytes: int | None = None,
    alpha: complex | None = None,
    beta: complex | None = None,
    out_dtype: Any = None,
    accumulate: Any = None,
    conj_a: bool = False,
    conj_b: bool = False,
    conj: int | Sequence[int] | None = None,
    scale_a: Array | Spec | Scale | complex | None = None,
    scale_b: Array | Spec | Scale | complex | None = None,
    groups: Groups | None = None,
    activation: Activation | None = None,
    config: Config | None = None,
    workspace: Any = None,
    stream: Any = None,
) -> Plan:
    """Plan a call of `einsum` or of `contract`, on arrays, Specs or Blocks. No data is read and no kernel is compiled.

    The types are `contract`'s if one of its own keywords is given, and otherwise `einsum`'s.
    """
    subscripts, operands = split_arguments(subscripts, operands)
    contracts_own = c, alpha, beta, out_dtype, accumulate, conj, scale_a, scale_b, groups, activation
    needs_contract = conj_a or conj_b or any(x is not None for x in contracts_own)
    needs_einsum = dtype is not None or casting != "safe"
    is_steered = any(x is not None for x in (config, workspace, stream))
    function = "contract" if needs_contract or (is_steered and not needs_einsum and len(operands) <= 2) else "einsum"
    einsum_options = dtype, order, casting, frozen(optimize), max_bytes
    contract_options = out_dtype, accumulate, conj_a, conj_b, config, activation
    fields, (scale_a, scale_b, runs, rows) = take_apart(groups, scale_a, scale_b)
    request = Request(function, subscripts, precision, *einsum_options, *contract_options, (), *fields)
    if conj is not None:
        request = request._replace(conj=read_conj(conj, request, operands))
    try:
        if needs_contract and needs_einsum:
            raise TypeError(
                "c, alpha, beta, out_dtype, accumulate, conj, conj_a, conj_b, scale_a, scale_b, groups and activation "
                "are contract's, and do not go with einsum's dtype or casting."
            )
        alpha = 1 if alpha is None else alpha
        number_a, scale_a = split_scale("scale_a", scale_a)
        number_b, scale_b = split_scale("scale_b", scale_b)
        _, beta, scaling = read_scalars(alpha, beta, c is not None, number_a, number_b)
        limit, buffer = split_workspace(workspace)
        named = name_arrays(operands, (c, scale_a, scale_b, runs, rows, out, buffer))
        defaults = _Defaults(alpha, None if c is None else beta, number_a, number_b, workspace, stream)
        if any(type(array) in SPARSE_ROUTES for array in named.values()):
            from .blocks import outline_of

            return SparsePlan(outline_of(request, named, limit, scaling), defaults)
        on_device, host_runs = split_host_runs(request, named)
        library, arrays = _adopted(on_device)
        call = describe_call(request, library, named | arrays | host_runs, limit, scaling)
        has_buffers = call.out or call.buffer
        addresses = {name: library.address(x) for name, x in arrays.items()} if library and has_buffers else {}
        # Runs on the host are copied before anything is written, so any address that no array has will do for them.
        in_order = [addresses.get(name, 0) for name in named] if len(addresses) == len(on_device) else []
        if call.out and in_order:
            call = call._replace(out_overlaps=Aliasing(call).out_overlaps(in_order))
        program = plan_call(call)
        if host_runs and not isinstance(runs, Spec):
            HostRuns(request, program.equation.extents).checked_ends(runs)
        if call.buffer:
            check_buffer(call.buffer.spec, program.workspace_size)
            check_buffer_address(call.buffer.spec, addresses.get("workspace", 0))
            if in_order:
                Aliasing(call).check_buffer(in_order)
    except REPORTED as error:
        raise request.explain(error, operands) from None
    return Plan(program, defaults)
