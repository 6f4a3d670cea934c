"""JAX arrays beside jax.numpy, eagerly and under its transformations, with every product in einfold's callback."""

import re
from functools import partial
from types import SimpleNamespace
from typing import get_args

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends import ints
from hypothesis import given, settings
from numpy.testing import assert_array_equal
from random_calls import equations

import einfold
from einfold.core.problem import Activation
from einfold.frontend.dispatch import forget_warm_calls
from einfold.testing import assert_allclose
from einfold.tracing import jax_choice

ACTIVATIONS = {
    "relu": jax.nn.relu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": jax.nn.gelu,
    "silu": jax.nn.silu,
}


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)], scope="module")
def device(request):
    return jax.devices(request.param)[0]


@pytest.fixture(autouse=True, scope="module")
def every_callback_pays():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax_choice, "callback_pays", lambda contraction: True)
        forget_warm_calls()
        yield
    forget_warm_calls()


def arrays(device, *shapes, dtype="float32"):
    return [jax.device_put(ints(*shape, seed=seed, dtype=dtype), device) for seed, shape in enumerate(shapes)]


def assert_same(found, expected):
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert isinstance(x, jax.Array) and x.devices() == y.devices()
        assert_array_equal(x, y, strict=True)


def value_and_gradients(function):
    def both(*inputs):
        value, pull_back = jax.vjp(function, *inputs)
        return value, pull_back(ints(*value.shape, dtype=value.dtype.name))

    return jax.jit(both)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.disable_jit()], ids=["eager", "jit", "no jit"])
def test_each_function(device, wrap):
    def ours(a, b):
        products = einfold.einsum("bik,kj,lj", a, b, b), einfold.matmul(a, b), einfold.tensordot(a, b, 1)
        return products, einfold.gemm(a, b, b[0], alpha=2), einfold.transpose(a), einfold.einsum("ii->i", b[:, :4])

    a, b = arrays(device, (2, 3, 4), (4, 5))
    assert_same(wrap(ours)(a, b), ((a @ b @ b.T, a @ b, a @ b), 2 * a @ b + b[0], a.T, b.diagonal()))


@settings(max_examples=20)
@given(equation=equations())
def test_random_equations_and_their_gradients(device, equation):
    subscripts, shapes = equation
    inputs = [ints(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    value, gradients = value_and_gradients(partial(einfold.einsum, subscripts))(*jax.device_put(inputs, device))
    assert_array_equal(value, np.einsum(subscripts, *inputs), strict=True)
    for index, gradient in enumerate(gradients):  # a linear function's gradient is known by its values
        direction = ints(*shapes[index], seed=9)
        moved = np.einsum(subscripts, *inputs[:index], direction, *inputs[index + 1 :])
        assert np.vdot(gradient, direction) == np.vdot(ints(*value.shape), moved)


@pytest.mark.parametrize(
    "transform",
    [
        value_and_gradients,
        lambda f: jax.jacfwd(f, (0, 1, 2), holomorphic=True),
        lambda f: jax.hessian(lambda a, b, c: f(a, b, c).sum(), holomorphic=True),
        lambda f: lambda a, b, c: jax.vmap(f, (None, None, 1))(a, b, a),
        lambda f: lambda a, b, c: jax.vmap(f, (1, None, None))(a * a[..., None], b, c),
        lambda f: lambda a, b, c: jax.linear_transpose(lambda b: f(a, b, None), b)(a),
    ],
)
def test_transformations(device, transform):
    def ours(a, b, c):
        return einfold.gemm(einfold.einsum("ii,ij,jk->ik", a, a, b), a, c, alpha=2j, conj_a=True)

    def theirs(a, b, c):
        return 2j * jnp.einsum("ii,ij,jk->ik", a, a, b).conj() @ a + (0 if c is None else c)

    inputs = arrays(device, (3, 3), (3, 3), (3,), dtype="complex64")
    with jax.default_matmul_precision("highest"):
        assert_same(jax.jit(transform(ours))(*inputs), jax.jit(transform(theirs))(*inputs))


@pytest.mark.parametrize("activation", get_args(Activation))
def test_activations_and_scales(device, activation):
    def ours(a, b, c, scale):
        return einfold.gemm(a, b, c, scale_a=scale, beta=0.5, activation=activation)

    def theirs(a, b, c, scale):
        return ACTIVATIONS[activation](scale * (a @ b) + 0.5 * c)

    inputs = arrays(device, (2, 3), (3, 4), (4,), (2, 1))
    found, expected = ((f(*inputs), value_and_gradients(f)(*inputs)) for f in (ours, theirs))
    jax.tree.map(partial(assert_allclose, rtol=1e-5, atol=1e-5), found, expected)


@pytest.mark.parametrize(
    "dtypes", [("int32", "bfloat16"), ("int8", "int8"), ("float16", "complex64"), ("bool", "bool")]
)
def test_types_are_jaxs(device, dtypes):
    (a,), (b,) = (arrays(device, (3, 3), dtype=dtype) for dtype in dtypes)
    assert_same(einfold.einsum("ik,kj", a, b), jnp.einsum("ik,kj", a, b))
    assert_same(einfold.einsum(",ij->ji", 2, b), 2 * b.T)


def test_64_bit_types_follow_the_setting(device):
    (a,) = arrays(device, (3, 3))
    assert einfold.einsum("ik,kj", a, a, dtype="float64").dtype == np.float32
    with jax.enable_x64():
        assert_same(einfold.einsum("ik,kj", a, a, dtype="float64"), (a @ a).astype("float64"))


def test_large_operands_with_a_workspace(device):
    a, b = arrays(device, (200, 40, 6), (6, 40, 72))
    expected = np.einsum("ikl,lkj,mkj->im", a, b, b, optimize=True)
    assert_array_equal(einfold.einsum("ikl,lkj,mkj->im", a, b, b), expected)
    assert_array_equal(einfold.einsum("ikl,lkj,mkj->im", a, b, b, max_bytes=4000), expected)


def test_mistakes(device):
    (a,) = arrays(device, (2, 3))
    with pytest.raises(ValueError, match="Index k is 3 in operand 0 but 2"):
        jax.jit(partial(einfold.einsum, "ik,kj"))(a, a)
    with pytest.raises(TypeError, match="operand 0 is from JAX but out is from NumPy"):
        einfold.einsum("ij,ij->ij", a, np.asarray(a), out=np.array(a))
    with pytest.raises(TypeError, match="key<fry> is not supported"):
        einfold.einsum("i->", jax.random.split(jax.random.key(0)))
    with pytest.raises(TypeError, match="JAX arrays are immutable"):
        einfold.einsum("ij,ij->ij", a, a, out=a)


def test_the_types_of_jax_0_9_which_name_their_varying_axes_otherwise(monkeypatch):
    (a,), typeof = arrays(jax.devices("cpu")[0], (3, 3)), jax.typeof
    monkeypatch.setattr(jax, "typeof", lambda array: SimpleNamespace(sharding=typeof(array).sharding, vma=frozenset()))
    assert_same(einfold.einsum("xy,yz->zx", a, a), (a @ a).T)


@pytest.mark.parametrize(
    ("subscripts", "policy", "is_saved"),
    [
        ("bij,bjk->bik", "dots_saveable", True),
        ("bij,bjk->ik", "dots_with_no_batch_dims_saveable", True),
        ("bij,bjk->bik", "dots_with_no_batch_dims_saveable", False),
        ("bij,bjk->bik", "nothing_saveable", False),
    ],
)
def test_checkpoint_policies_see_a_product(device, subscripts, policy, is_saved):
    def saved_and_gradients(einsum):
        @partial(jax.checkpoint, policy=getattr(jax.checkpoint_policies, policy))
        def loss(a, b):
            return (einsum(subscripts, a, b) ** 2).sum()

        _, pull_back = jax.vjp(loss, *arrays(device, (2, 3, 4), (2, 4, 5)))
        return sorted(x.size for x in jax.tree.leaves(pull_back)), pull_back(np.float32(1))

    (saved, found), (saved_by_jax, expected) = map(saved_and_gradients, (einfold.einsum, jnp.einsum))
    assert saved == saved_by_jax and len(saved) == 2 + is_saved
    assert_same(found, expected)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "complex64"])
@pytest.mark.parametrize("subscripts", ["bij,bjk->bik", "bij,bjk->ik"])
def test_the_dot_that_policies_see_costs_nothing(device, subscripts, dtype):
    inputs = arrays(device, (2, 3, 4), (2, 4, 5), dtype=dtype)
    program = jax.jit(partial(einfold.einsum, subscripts)).lower(*inputs).compile().as_text()
    assert "xla_buffer_python" in program and not re.search(r" (dot|multiply|fusion|convert)\(", program)


def test_an_exported_program_has_no_callback(device):
    def function(a, b, c):
        return einfold.gemm(einfold.einsum("ij,jk,kl", a, b, b), b, c, alpha=2, activation="relu")

    inputs = arrays(device, (2, 3), (3, 3), (3,))
    expected = value_and_gradients(lambda a, b, c: jax.nn.relu(2 * a @ b @ b @ b + c))(*inputs)
    for platforms in ["cuda" if device.platform == "gpu" else "cpu"], ["cpu", "cuda", "tpu"]:
        exported = jax.export.export(jax.jit(function), platforms=platforms)(*map(np.asarray, inputs))
        assert "custom_call" not in exported.mlir_module()
    assert_same(value_and_gradients(exported.call)(*inputs), expected)


@pytest.mark.gpu
def test_nothing_passes_through_the_host():
    a, b = arrays(jax.devices("gpu")[0], (256, 128), (128, 192), dtype="bfloat16")
    gradient = jax.jit(jax.grad(lambda a, b: einfold.matmul(a, b).astype("float32").sum()))
    assert "xla_buffer_python_gpu_callback" in gradient.lower(a, b).as_text()
    with jax.transfer_guard("disallow_explicit"):
        found = einfold.matmul(a, b), gradient(a, b)
    assert_same(found, (a @ b, jnp.broadcast_to(b.sum(1), a.shape)))


@pytest.mark.gpu
def test_tf32_follows_the_setting():
    a, identity = jnp.full((512, 512), 1 + 2**-20), jnp.eye(512)
    assert_same(einfold.matmul(a, identity), a)
    with jax.default_matmul_precision("tensorfloat32"):
        assert_same(einfold.matmul(a, identity), jnp.ones_like(a))


def test_groups_and_scales_are_refused():
    x, w = jnp.ones((4, 2)), jnp.ones((2, 3, 2))
    with pytest.raises(TypeError, match="JAX arrays do not take Groups"):
        einfold.contract("tk,enk->tn", x, w, groups=einfold.Groups("t", by="e", sizes=jnp.array([1, 3])))
    with pytest.raises(TypeError, match="JAX arrays do not take a Scale"):
        einfold.contract("tk,enk->ten", x, w, scale_a=einfold.Scale(x, "tk"))
