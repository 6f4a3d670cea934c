"""Groups and Scales under autograd and torch's other tools, against a dense einsum with a 0/1 matrix for the runs."""

import io
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
import pytest
import torch
from backends import CUDA, IN_TORCH, TORCH, capturing, ints, on_torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import einfold
from einfold import Groups, Scale
from einfold.frontend.program import listeners
from einfold.tracing.torch_rows import gather, scatter_add

EXTENTS = {"t": 7, "e": 3, "k": 5, "n": 4, "b": 2, "j": 2}
SIZES, ROWS = (2, 0, 3), (3, 0, 3, 1, 3, 2, 2)  # only dead rows of the product read row 2 of the source


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@dataclass
class Case:
    """A call's form. Any groups cut t by e. `c` and the scales are labels, with "1" for a mode that is broadcast.

    A scale that is a pair of labels and blocks is a Scale.
    """

    subscripts: str
    sizes: tuple | None = SIZES
    rows: tuple | None = None
    c: str | None = None
    scale_a: str | tuple | None = None
    scale_b: str | tuple | None = None
    options: dict = field(default_factory=dict)

    def __post_init__(self):
        operands, self.output = self.subscripts.split("->")
        self.terms = dict(enumerate(operands.split(",")))
        self.count, self.blocks = len(self.terms), {}
        self.extents = EXTENTS | {"1": 1} | ({"e": len(self.sizes)} if self.sizes else {})
        for role in "c", "scale_a", "scale_b":
            if isinstance(form := getattr(self, role), tuple):
                self.terms[role], self.blocks[role] = form
            elif form is not None:
                self.terms[role] = form
        first = int("t" not in self.terms[0])
        self.gathered = {first, ("scale_a", "scale_b")[first]} & {0, 1, *self.blocks} if self.rows else set()

    def __str__(self):
        extras = {name: getattr(self, name) for name in ("rows", "c", "scale_a", "scale_b")} | self.options
        return " ".join([self.subscripts, *(f"{name}={x}" for name, x in extras.items() if x is not None)])

    def stored(self, name):
        return self.extents | ({"t": max(self.rows) + 1} if name in self.gathered else {})

    def tensors(self, on=TORCH, dtype="float32"):
        shapes = (
            [-(-self.stored(name)[label] // self.blocks.get(name, {}).get(label, 1)) for label in term]
            for name, term in self.terms.items()
        )
        return [on(ints(*shape, seed=seed, dtype=dtype)).requires_grad_() for seed, shape in enumerate(shapes)]

    def groups(self, device):
        rows = self.rows and torch.tensor(self.rows, device=device)
        return self.sizes and Groups(
            "t", by="e", ends=torch.tensor([*accumulate(self.sizes)], device=device), rows=rows
        )

    def ours(self, *tensors, groups=None):
        extras = dict(zip([*self.terms][self.count :], tensors[self.count :], strict=True))
        extras |= {role: Scale(extras[role], self.terms[role], block=block) for role, block in self.blocks.items()}
        groups = groups or self.groups(tensors[0].device)
        return einfold.contract(self.subscripts, *tensors[: self.count], groups=groups, **extras, **self.options)

    def reference(self, *tensors):
        device, dense = tensors[0].device, {}
        for (name, term), x in zip(self.terms.items(), tensors, strict=True):
            for axis, label in enumerate(term):
                index = torch.arange(self.stored(name)[label]) // self.blocks.get(name, {}).get(label, 1)
                index = index[[*self.rows]] if label == "t" and name in self.gathered else index
                x = x.index_select(axis, index.to(device))
            is_conjugated = self.options.get({0: "conj_a", 1: "conj_b"}.get(name))
            dense[name] = term.replace("1", "z"), x.conj() if is_conjugated else x

        def product(*factors):
            terms, arrays = zip(*factors, strict=True)
            return torch.einsum(f"{','.join(terms)}->{self.output}", *arrays)

        c, runs = dense.pop("c", None), []
        if self.sizes:
            member = np.zeros((self.extents["t"], len(self.sizes)))
            member[np.arange(sum(self.sizes)), np.repeat(np.arange(len(self.sizes)), self.sizes)] = 1
            runs = [("te", torch.tensor(member).to(tensors[0]))]
        value = self.options.get("alpha", 1) * product(*dense.values(), *runs)
        if c:
            by_group = runs if "e" in c[0] and "e" not in self.output else []
            value = value + self.options.get("beta", 1) * product((self.output, torch.ones_like(value)), c, *by_group)
        return IN_TORCH[self.options["activation"]](value) if "activation" in self.options else value


def result_and_gradients(function, tensors):
    result = function(*tensors)
    cotangent = torch.from_numpy(ints(*result.shape, seed=9)).to(result)
    return result, torch.autograd.grad(result, [x for x in tensors if x.requires_grad], cotangent)


def assert_same_gradients(case, tensors, function=None):
    assert_same(result_and_gradients(function or case.ours, tensors), result_and_gradients(case.reference, tensors))


KEPT, SUMMED, DENSE = "tk,enk->tn", "tn,tk->enk", "tk,nk->tn"
BY_K, BY_N_AND_K = ("tk", {"k": 2}), ("enk", {"n": 3, "k": 2})
LAYER = Case(KEPT, c="e1n")
GATHERING = Case(KEPT, rows=ROWS, c="e1n", options={"activation": "relu"})
QUANTISED = Case(KEPT, rows=ROWS, scale_a=BY_K, scale_b=BY_N_AND_K)
MAIN = [LAYER, GATHERING, QUANTISED]
CASES = [
    *MAIN,
    Case("ekn,kt->nt", rows=ROWS, c="en1", options={"alpha": 2, "beta": -3}),
    Case("btk,ebnk->btn", c="e111"),
    Case("tkj,enk->tn", c="11n"),
    Case("tkk,enk->tn", c="tn"),
    Case(KEPT, sizes=(4,), c="e1n"),
    Case(KEPT, sizes=(4,), c="e1n", scale_b="n"),
    Case(KEPT, c="e1n", scale_a="t1", scale_b="e1n", options={"beta": 2, "activation": "relu"}),
    Case(KEPT, rows=ROWS, scale_a=("nt", {"t": 3}), scale_b=("ne", {"e": 2, "n": 3})),
    Case(KEPT, rows=ROWS, scale_a="t1", scale_b=("k", {"k": 9})),
    Case(SUMMED, c="nk", scale_a="e11"),
    Case(SUMMED, rows=ROWS, scale_a=("tn", {"t": 3}), scale_b=("kt", {"t": 2})),
    Case(DENSE, None, c="n", scale_a=BY_K, scale_b=("nk", {"n": 3, "k": 2})),
    Case(DENSE, None, scale_a=("nt", {"t": 4}), scale_b=("k", {}), options={"activation": "relu"}),
    Case("tk->t", None, c="t", scale_a=BY_K, scale_b=("t", {"t": 2})),
    Case("tk,kn,nj->tj", None, scale_b=("jt", {})),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_gradients(case):
    tensors = case.tensors()
    assert_same_gradients(case, tensors)
    for wanted in tensors:  # less is saved for one gradient
        assert_same_gradients(case, [x if x is wanted else x.detach() for x in tensors])


@pytest.mark.gpu
@pytest.mark.parametrize("case", MAIN, ids=str)
def test_gradients_on_a_gpu(case):
    assert_same_gradients(case, case.tensors(CUDA))


@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_gradients_for_any_runs_and_rows(data):
    ends = sorted(data.draw(st.lists(st.integers(0, 7), min_size=3, max_size=3)))
    rows = data.draw(st.none() | st.tuples(st.just(3), *[st.integers(0, 3)] * 6))
    subscripts, c, scale = data.draw(st.sampled_from([(KEPT, "e1n", BY_K), (SUMMED, "enk", ("tn", {"t": 3}))]))
    case = Case(subscripts, tuple(np.diff([0, *ends]).tolist()), rows, c, data.draw(st.sampled_from([None, scale])))
    assert_same_gradients(case, case.tensors())


@pytest.mark.parametrize("case", [CASES[index] for index in (1, 2, 9, 13)], ids=str)
def test_second_derivatives_and_forward_mode(case):
    def derivatives(function):
        tensors = case.tensors()
        first = torch.autograd.grad(function(*tensors).square().sum(), tensors, create_graph=True)
        directions = [torch.from_numpy(ints(*x.shape, seed=7)) for x in tensors]
        return torch.autograd.grad(first, tensors, directions), torch.func.jvp(function, (*tensors,), (*directions,))

    assert_same(derivatives(case.ours), derivatives(case.reference))


def test_complex_gradients():
    case = Case(KEPT, rows=ROWS, c="e1n", scale_a=BY_K, options={"conj_b": True, "alpha": 1j, "beta": 2 - 1j})
    assert_same_gradients(case, case.tensors(dtype="complex64"))


@pytest.mark.parametrize("shape", [(1, 2, 5), (7, 1, 5), (7, 2, 1)], ids=str)
def test_an_operand_that_is_broadcast_along_the_ragged_label_or_a_scales(shape):
    case = Case("tbk,tbn->ekn", scale_a=("tk", {"t": 2}))
    case.extents["k"] = shape[2]
    _, *others = case.tensors()
    tensors = [TORCH(ints(*shape)).requires_grad_(), *others]
    expected = result_and_gradients(lambda a, *others: case.reference(a.expand(7, 2, -1), *others), tensors)
    assert_same(result_and_gradients(case.ours, tensors), expected)


@on_torch
@pytest.mark.parametrize("case", [*MAIN, CASES[9]], ids=str)
def test_nan_outside_the_runs_reaches_no_gradient(on, case):
    clean, cotangent = case.tensors(on), on(ints(7, 4))
    expected = torch.autograd.grad(case.reference(*clean), clean, cotangent)
    poisoned = [x.detach().clone() for x in clean]
    for (name, term), x in zip(case.terms.items(), poisoned, strict=True):
        x[1 if term[0] == "e" else 2 if name in case.gathered else slice(5, None)] = torch.nan
        x.requires_grad_()
    cotangent[5:] = torch.nan
    assert_same(torch.autograd.grad(case.ours(*poisoned), poisoned, cotangent), expected)


@on_torch
def test_each_gradient_is_one_product_in_its_tensors_layout(on):
    x, w = on(ints(5, 7).T).requires_grad_(), on(ints(3, 5, 4).transpose(0, 2, 1)).requires_grad_()
    result, programs = Case(KEPT).ours(x, w), []
    cotangent = torch.ones_like(result)
    listeners.append(programs.append)
    try:
        gradients = torch.autograd.grad(result, [x, w], cotangent)
    finally:
        listeners.remove(programs.append)
    assert [gradient.stride() for gradient in gradients] == [x.stride(), w.stride()]
    assert [[step.problem.grouping[:2] for step in program.steps] for program in programs] == [[("t", "e")]] * 2


@on_torch
def test_16_bit_gradients_are_summed_in_float32(on):
    """In bfloat16, a running sum of ones would stop at 256."""
    x, w, bias = (torch.ones(x, dtype=torch.bfloat16, device=on.device) for x in [(2, 8), (2, 8, 8), (2, 1, 8)])
    rows = torch.zeros(512, dtype=torch.int32, device=on.device)
    groups = Groups("t", by="e", sizes=[512, 0], rows=rows)
    result = einfold.contract(KEPT, x.requires_grad_(), w, bias.requires_grad_(), groups=groups)
    of_x, of_bias = torch.autograd.grad(result, [x, bias], torch.ones_like(result))
    assert (of_x[:, 0].tolist(), of_bias[:, 0, 0].tolist()) == ([512 * 8, 0], [512, 0])


@on_torch
def test_rows_out_of_range_read_as_zeros_and_add_nothing(on):
    x, rows = on(ints(3, 2)), torch.tensor([2, -1, 0, 2**40, 2, 3], device=on.device)
    picks = (rows[:, None] == torch.arange(3, device=on.device)).float()
    assert_same(gather(x, 0, rows), picks @ x)
    assert_same(scatter_add(y := on(ints(2, 6)), 1, rows, 3), y @ picks)


@pytest.mark.gpu
def test_bad_ends_and_rows_on_a_gpu_have_the_gradients_of_what_they_read_as():
    case = Case(KEPT, (2, 0, 5), (3, 0, 4, 1, 4, 2, 2), c="e1n", scale_a=BY_K)  # row 4 stands for those out of range
    x, w, c, scale = case.tensors(CUDA)
    ends, rows = (torch.tensor(each, device="cuda") for each in ([2, -5, 99], [3, 0, -1, 1, 1 << 40, 2, 2]))
    groups, is_real = Groups("t", by="e", ends=ends, rows=rows), torch.arange(5, device="cuda")[:, None] < 4
    found = result_and_gradients(lambda *_: case.ours(x[:4], w, c, scale[:4], groups=groups), [x, w, c, scale])
    assert_same(found, result_and_gradients(lambda *_: case.reference(x * is_real, w, c, scale), [x, w, c, scale]))


@on_torch
def test_the_scatter_add_gives_the_same_bits_every_time(on):
    generator = torch.Generator().manual_seed(0)
    x, rows = torch.randn(20_000, 16, generator=generator), torch.randint(50, (20_000,), generator=generator)
    first, *others = (scatter_add(x.to(on.device), 0, rows.to(on.device), 50) for _ in range(4))
    assert all(torch.equal(first, other) for other in others)
    torch.testing.assert_close(first.cpu(), torch.zeros(50, 16).index_add(0, rows, x), rtol=0, atol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("case", MAIN, ids=str)
def test_a_cuda_graph_of_both_passes_sees_new_runs(case):
    tensors, groups, graph = case.tensors(CUDA), case.groups("cuda"), torch.cuda.CUDAGraph()
    cotangent, stream = CUDA(ints(7, 4, seed=9)), torch.cuda.Stream()

    def step():
        result = case.ours(*tensors, groups=groups)
        return result.detach(), torch.autograd.grad(result, tensors, cotangent)

    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.synchronize()
    with capturing(graph):
        found = step()
    groups.ends.copy_(torch.tensor([0, 4, 7]))
    graph.replay()
    moved = Case(case.subscripts, (0, 4, 3), case.rows, case.c, case.scale_a, case.scale_b, case.options)
    assert_same(found, result_and_gradients(moved.reference, tensors))


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_a_gradient_passes_through_8_bit_weights(dtype):
    case = Case(KEPT, scale_b=BY_N_AND_K)
    x, w, scale = case.tensors()
    found = result_and_gradients(case.ours, [x.bfloat16(), w.detach().to(dtype), scale])
    result, (of_x, of_scale) = result_and_gradients(case.reference, [x, w.detach(), scale])
    assert_same(found, (result.bfloat16(), (of_x.bfloat16(), of_scale)))


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_sizes_on_the_host(kind):
    tensors = LAYER.tensors()
    assert_same_gradients(LAYER, tensors, lambda *x: LAYER.ours(*x, groups=Groups("t", by="e", sizes=kind(SIZES))))
    with pytest.raises(ValueError, match="sizes of index t add up to 8") as caught:
        LAYER.ours(*tensors, groups=Groups("t", by="e", sizes=kind([2, 3, 3])))
    assert str(caught.value).count("got shapes") == 1


def test_changing_the_sizes_after_the_call_changes_no_gradient():
    tensors, sizes = LAYER.tensors(), np.array(SIZES)

    def call_then_change(*tensors):
        result = LAYER.ours(*tensors, groups=Groups("t", by="e", sizes=sizes))
        sizes[:] = 1
        return result

    assert_same_gradients(LAYER, tensors, call_then_change)


def test_a_plan_with_a_result_in_fortran_order():
    tensors, groups = LAYER.tensors(), LAYER.groups("cpu")
    x, w, c = (x.detach() for x in tensors)
    plan = einfold.plan(KEPT, x, w, c=c, groups=groups, order="F")
    assert_same_gradients(LAYER, tensors, lambda x, w, c: plan(x, w, c=c, groups=groups))
    assert plan(*tensors[:2], c=c, groups=groups).stride() == (1, 7)


def test_autocast():
    tensors = LAYER.tensors()
    with torch.autocast("cpu", torch.bfloat16):
        found = result_and_gradients(LAYER.ours, tensors)
    result, gradients = result_and_gradients(LAYER.reference, tensors)
    assert_same(found, (result.bfloat16(), gradients))


@pytest.mark.parametrize("case", MAIN, ids=str)
def test_checkpointing(case):
    assert_same_gradients(case, case.tensors(), lambda *x: checkpoint(case.ours, *x, use_reentrant=False))


@pytest.mark.parametrize("case", [LAYER, QUANTISED, CASES[9]], ids=str)
def test_vmap_over_each_tensor(case):
    tensors = [x.detach() for x in case.tensors()]
    for index, x in enumerate(tensors):
        inputs = [*tensors[:index], torch.stack([x, 1 - x], -1), *tensors[index + 1 :]]
        axes = tuple(-1 if each == index else None for each in range(len(tensors)))
        assert_same(torch.vmap(case.ours, axes)(*inputs), torch.vmap(case.reference, axes)(*inputs))


@pytest.mark.parametrize("case", MAIN, ids=str)
def test_jacobians(case):
    tensors = tuple(case.tensors())
    expected = torch.autograd.functional.jacobian(case.reference, tensors)
    assert_same(torch.func.jacrev(case.ours, tuple(range(len(tensors))))(*tensors), expected)
    assert_same(torch.autograd.functional.jacobian(case.ours, tensors, vectorize=True), expected)


def test_vmap_over_the_runs_is_refused():
    tensors = LAYER.tensors()
    with pytest.raises(ValueError, match="vmap cannot map over the sizes, ends or rows"):
        torch.vmap(lambda x: LAYER.ours(*tensors, groups=Groups("t", by="e", sizes=x)))(torch.tensor([SIZES] * 2))


def layer(x, w, c, scale, sizes, rows):
    groups = Groups("t", by="e", sizes=sizes, rows=rows)
    return einfold.contract(KEPT, x, w, c, scale_a=Scale(scale, "tk", block={"k": 2}), groups=groups, activation="relu")


def assert_computes_the_layer(function, sizes, kind=torch.tensor, on=TORCH, **extents):
    rows = (*ROWS, *ROWS)[: extents.get("t", 7)]
    case = Case(KEPT, sizes, rows, c="e1n", scale_a=BY_K, options={"activation": "relu"})
    case.extents |= extents
    indices = kind(sizes), torch.tensor(rows, device=on.device)
    assert_same_gradients(case, case.tensors(on), lambda *tensors: function(*tensors, *indices))


@pytest.fixture
def counter():
    torch._dynamo.reset()
    return CompileCounterWithBackend("aot_eager")


@pytest.mark.parametrize(("kind", "graphs"), [(torch.tensor, 1), (np.array, 1), (list, 2)])
def test_new_sizes_are_data_to_a_compiled_graph(counter, kind, graphs):
    compiled = torch.compile(layer, backend=counter, fullgraph=True)
    for sizes in SIZES, (3, 2, 2), (0, 7, 0), (1, 1, 4):
        assert_computes_the_layer(compiled, sizes, kind)
    assert counter.frame_count == graphs  # torch takes Python's numbers as constants until they change


def test_compiling_with_dynamic_shapes(counter):
    compiled = torch.compile(layer, backend=counter, fullgraph=True, dynamic=True)
    assert_computes_the_layer(compiled, SIZES, n=6, k=9)
    assert_computes_the_layer(compiled, (2, 0, 3, 1, 4), t=12, n=8, k=13)
    assert counter.frame_count == 1


@pytest.mark.gpu
def test_inductor_with_sizes_on_the_gpu():
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(layer, backend=counter, fullgraph=True)
    for sizes in SIZES, (0, 7, 0):
        assert_computes_the_layer(compiled, sizes, lambda sizes: torch.tensor(sizes, device="cuda"), CUDA)
    assert counter.frame_count == 1


class Layer(torch.nn.Module):
    forward = staticmethod(layer)


def exported(inputs):
    torch.export.save(torch.export.export(Layer(), inputs), file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue())).module()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("record", [exported, lambda inputs: torch.jit.trace(layer, inputs)], ids=["export", "trace"])
def test_a_recorded_graph_takes_new_sizes_and_trains(record):
    tensors = Case(KEPT, rows=ROWS, c="e1n", scale_a=BY_K).tensors()
    assert_computes_the_layer(record((*tensors, torch.tensor(SIZES), torch.tensor(ROWS))), (1, 5, 0))


def test_meta_tensors_get_shapes():
    tensors = [x.detach().to("meta").requires_grad_() for x in Case(SUMMED).tensors()]
    result = Case(SUMMED).ours(*tensors, groups=Groups("t", by="e", sizes=SIZES))
    assert result.shape == (3, 4, 5)
    assert [x.shape for x in torch.autograd.grad(result.sum(), tensors)] == [(7, 4), (7, 5)]
