"""array.h against PyTorch, and against its own finite differences."""

import re
import sys
from ctypes import c_bool

import numpy as np
import pytest
import torch
from api.arrays import ALL, Graph, RefusalError, call
from safetensors.numpy import load_file
from safetensors.torch import save_file
from support import BUILD, ROOT, YOKE, distance, run
from torch.nn import functional

pytestmark = pytest.mark.full

FUNCTIONS = [
    functional.silu,
    torch.sigmoid,
    torch.tanh,
    torch.exp,
    torch.log,
    functional.softplus,
    torch.sqrt,
    torch.floor,
    torch.cos,
    torch.sin,
]
INDICES = [[2, 0], [2, 1]]


def attention(q, k, v, window):
    age = torch.arange(q.shape[1])[:, None] - torch.arange(q.shape[1])
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    mask = (age >= 0) & (age < window)
    return functional.scaled_dot_product_attention(q, k, v, mask, scale=0.7, enable_gqa=True).transpose(1, 2)


def rope(x):
    angles = (torch.arange(x.shape[1])[:, None] * 50.0 ** (-torch.arange(4) / 4))[:, None]
    turned = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones(1), angles)
    return torch.cat([turned.real, turned.imag], -1)


def delta_rule(q, k, v, decay, beta):
    q, k = (x.repeat_interleave(2, 2) for x in (q, k))
    state, results = 0 * k[:, 0, :, :, None] * v[:, 0, :, None], []
    for i in range(q.shape[1]):
        state = state * decay[:, i, :, None, None]
        error = v[:, i] - (state * k[:, i, ..., None]).sum(2)
        state = state + k[:, i, ..., None] * (beta[:, i, :, None] * error)[:, :, None]
        results.append((state * q[:, i, ..., None]).sum(2))
    return torch.stack(results, 1)


def plain(name, *arguments):
    return lambda graph, *arrays: getattr(graph, name)(*arrays, *arguments)


def cases():
    """The shapes of the inputs, what yoke does with them, and what PyTorch does."""
    for number, function in enumerate(FUNCTIONS):
        yield [(3, 70)], plain("apply", number), function
    for shapes in [[(2, 1, 5), (3, 1)], [(), (4, 3)], [(2, 3), (2, 3)], [(1, 1), (1,)]]:
        for name in ["add", "subtract", "multiply", "divide", "maximum"]:
            yield shapes, plain(name), getattr(torch, name)
        yield shapes, plain("swiglu"), lambda a, b: functional.silu(a) * b
    for axis in [0, 1, -1, ALL]:
        for name, function in [("sum", torch.sum), ("mean", torch.mean), ("max", torch.amax)]:
            yield (
                [(3, 2, 19)],
                plain(name, axis),
                lambda x, f=function, a=axis: f(x, (0, 1, 2) if a == ALL else a),
            )
    for axis in range(3):
        yield [(5, 4, 9)], plain("swap_axes", axis, -1), lambda x, a=axis: x.swapaxes(a, -1)
        yield [(5, 4, 9, 2)], plain("swap_axes", axis, 0), lambda x, a=axis: x.swapaxes(a, 0)
        yield [(5, 4, 9)], plain("slice", axis, 1, 2), lambda x, a=axis: x.narrow(a, 1, 2)
        yield (
            [(2, 3, 4), tuple(5 if i == axis else i + 2 for i in range(3))],
            plain("concatenate", axis),
            lambda *x, a=axis: torch.cat(x, a),
        )
        yield (
            [(3, 4, 5)],
            lambda g, x, a=axis: g.take(x, g.variable(INDICES), a),
            lambda x, a=axis: x[(slice(None),) * a + (torch.tensor(INDICES),)],
        )
    for shapes in [
        [(131, 140), (140, 67)],
        [(2, 3, 4, 5), (5, 6)],
        [(2, 1, 4, 5), (3, 5, 1)],
        [(1, 5), (2, 5, 3)],
    ]:
        yield shapes, plain("matmul"), torch.matmul
    yield [(6, 4)], plain("reshape", (2, 3, 1, 4)), lambda x: x.reshape(2, 3, 1, 4)
    yield [(3,)], plain("scale", -2.5), lambda x: -2.5 * x
    yield [(2, 3, 20)], plain("softmax"), lambda x: x.softmax(-1)
    yield [(2, 3, 20), (20,)], plain("rms_norm", 0.1), lambda x, gain: functional.rms_norm(x, [20], gain, 0.1)
    yield (
        [(2, 2, 7)],
        lambda g, x: g.cross_entropy(g.scale(x, 9.0), g.variable(INDICES)),
        lambda x: functional.cross_entropy(9 * x.transpose(1, 2), torch.tensor(INDICES), reduction="none"),
    )
    yield [(2, 5, 3, 8)], plain("rope", 50.0), rope
    for window in [0, 5]:
        yield (
            [(2, 70, 4, 6), (2, 70, 2, 6), (2, 70, 2, 3)],
            plain("attention", 0.7, window),
            lambda *x, w=window: attention(*x, w or 70),
        )
    yield (
        [(2, 35, 1, 3), (2, 35, 1, 3), (2, 35, 2, 4), (2, 35, 2), (2, 35, 2)],
        plain("delta_rule"),
        delta_rule,
    )
    yield (
        [(2, 6, 5), (5, 3)],
        plain("convolve"),
        lambda x, taps: functional.conv1d(functional.pad(x.mT, (2, 0)), taps[:, None], groups=5).mT,
    )
    yield (
        [(4, 3)],
        lambda g, x: g.gradients(g.apply(g.matmul(x, g.swap_axes(x, 0, 1)), 9), [x])[0],
        lambda x: 2 * torch.cos(x @ x.T) @ x,
    )


@pytest.mark.parametrize(("shapes", "ours", "theirs"), list(cases()))
def test_values_and_gradients(shapes, ours, theirs):
    """No two inputs are equal, and none is near a whole number, so that a small move crosses no kink."""
    chance, graph = np.random.default_rng(len(str(shapes))), Graph()
    sizes = [int(np.prod(shape)) for shape in shapes]
    numbers = np.split(0.1 + 0.8 * chance.permutation(sum(sizes)) / sum(sizes), np.cumsum(sizes)[:-1])
    inputs = [some.reshape(shape).astype(np.float32) for some, shape in zip(numbers, shapes, strict=True)]
    variables, tensors = (
        list(map(graph.variable, inputs)),
        [torch.tensor(x, requires_grad=True) for x in inputs],
    )
    result, expected = ours(graph, *variables), theirs(*tensors)
    np.testing.assert_allclose(graph.read(result), expected.detach().numpy(), 1e-4, 1e-5, strict=True)
    probe = chance.normal(size=expected.shape).astype(np.float32)
    expected.backward(torch.tensor(probe))
    gradients = graph.gradients(graph.multiply(result, graph.variable(probe)), variables)
    for variable, gradient, tensor, values in zip(variables, gradients, tensors, inputs, strict=True):
        found, direction, ends = graph.read(gradient), chance.uniform(-1, 1, values.shape), []
        np.testing.assert_allclose(found, tensor.grad.numpy(), 1e-4, 1e-4, strict=True)
        for step in [2e-3, -2e-3, 0]:
            graph.set(variable, values + step * direction)
            ends.append((graph.read(result) * probe.astype(np.float64)).sum())
        assert (ends[0] - ends[1]) / 4e-3 == pytest.approx(
            (found * direction).sum(), abs=5e-3 * (1 + float(np.linalg.norm(found)))
        )


@pytest.mark.parametrize(("format", "error"), [("nvfp4", 0.12), ("affine8", 0.02), ("mxfp8", 0.04)])
def test_a_quantised_matrix(format, error):
    graph = Graph()
    weights, x, probe = (
        graph.normal(graph.handle, seed, 1.0, shape)
        for seed, shape in enumerate([(70, 128), (3, 50, 128), (3, 50, 70)])
    )
    dense = graph.read(weights)
    result = graph.linear(x, graph.quantize(weights, format))
    graph.set(weights, 0 * dense)
    (gradient,) = graph.gradients(graph.multiply(result, probe), [x])
    for found, expected in [(result, graph.read(x) @ dense.T), (gradient, graph.read(probe) @ dense)]:
        assert 0 < np.linalg.norm(graph.read(found) - expected) < error * np.linalg.norm(expected)


def test_random_numbers_and_argmax():
    graph = Graph()
    normal, uniform = graph.normal(graph.handle, 1, 3.0, (300, 300)), graph.uniform(graph.handle, 1, (90000,))
    values, units = graph.read(normal), graph.read(uniform)
    assert (
        abs(values.mean()) < 0.05
        and abs(values.std() - 3) < 0.05
        and abs((abs(values) < 3).mean() - 0.683) < 0.01
    )
    assert 0 <= units.min() < units.max() < 1 and abs(np.histogram(units, 10)[0] - 9000).max() < 400
    assert [(graph.read(graph.uniform(graph.handle, seed, (90000,))) == units).all() for seed in (1, 2)] == [
        True,
        False,
    ]
    for axis in [0, 1, ALL]:
        assert (graph.read(graph.argmax(normal, axis)) == values.argmax(None if axis == ALL else axis)).all()


@pytest.mark.parametrize(("method", "kind"), [(b"sgd", "SGD"), (b"adam", "Adam"), (b"adamw", "AdamW")])
def test_optimisers_are_pytorchs(method, kind):
    graph, starts = Graph(), [np.linspace(-2, 3, count, dtype=np.float32) for count in (5, 8)]
    variables, tensors = (
        list(map(graph.variable, starts)),
        [torch.tensor(x, requires_grad=True) for x in starts],
    )
    gradients = graph.gradients(graph.apply(graph.concatenate(*variables, 0), 9), variables)
    step = graph.optimizer(
        variables,
        gradients,
        method=method,
        learning_rate=0.1,
        largest_norm=2,
        schedule=b"linear",
        warmup=2,
        steps=6,
    )
    theirs = getattr(torch.optim, kind)(tensors)
    for rate in [0.05, 0.1, 0.1, 0.075, 0.05, 0.025, 0, 0]:
        theirs.param_groups[0]["lr"] = rate
        theirs.zero_grad()
        torch.cat(tensors).sin().sum().backward()
        torch.nn.utils.clip_grad_norm_(tensors, 2)
        theirs.step()
        step()
    assert (
        distance(np.concatenate(list(map(graph.read, variables))), torch.cat(tensors).detach().numpy()) < 1e-5
    )
    graph.set(variables[0], np.full(5, np.nan))
    before = graph.read(variables[1])
    with pytest.raises(RefusalError, match="the gradient of step 9 is NaN or Inf"):
        step()
    assert (graph.read(variables[1]) == before).all()


def test_files(tmp_path):
    graph, path = Graph(), str(tmp_path / "file")
    save_file({"a": torch.tensor([[1.5, -2]], dtype=torch.bfloat16), "whole": torch.tensor([1])}, path)
    loaded = graph.load(graph.handle, path, "a")
    for name, words in [("whole", "tensor whole is I64"), ("b", "has no tensor b")]:
        with pytest.raises(RefusalError, match=words):
            graph.load(graph.handle, path, name)
    call("array_save", path, [b"sum", b"a"], [graph.sum(loaded, ALL), loaded], 2, gives=c_bool)
    assert {name: data.tolist() for name, data in load_file(path).items()} == {"sum": -0.5, "a": [[1.5, -2]]}


@pytest.mark.parametrize(
    ("make", "words"),
    [
        *(
            (plain(name), f"{name} cannot take [2, 3] and [4, 5]")
            for name in ["add", "subtract", "matmul", "cross_entropy", "convolve"]
        ),
        (plain("concatenate", 0), "concatenate cannot take [2, 3] and [4, 5]"),
        (plain("rms_norm", 0.1), "rms_norm cannot take [2, 3] and [4, 5]"),
        (lambda g, a, b: g.attention(a, b, b, 1.0, 0), "attention cannot take [2, 3] and [4, 5]"),
        (lambda g, a, b: g.delta_rule(a, b, b, b, b), "delta_rule cannot take [2, 3] and [4, 5]"),
        (lambda g, a, b: g.reshape(a, (4, 2)), "reshape cannot make [4, 2] from [2, 3]"),
        (lambda g, a, b: g.reshape(a, (-1, 2)), "a size cannot be -1"),
        (lambda g, a, b: g.sum(a, -3), "[2, 3] has no axis -3"),
        (lambda g, a, b: g.slice(b, 0, 3, 2), "slice cannot take 2 from 3 on along axis 0 of [4, 5]"),
        (lambda g, a, b: g.slice(b, 0, 3, 0), "is empty"),
        (lambda g, a, b: g.read(g.take(b, g.variable([4]), 0)), "4 is no index along an axis of 4"),
        (lambda g, a, b: g.read(g.take(b, g.variable([0.5]), 0)), "0.5 is no index"),
        (lambda g, a, b: g.uniform(g.handle, 0, (1 << 20, 1 << 20)), "more than the limit"),
        (lambda g, a, b: g.uniform(g.handle, 0, (1,) * 9), "at most 8 axes"),
        (lambda g, a, b: g.set(g.scale(a, 1.0), np.ones(6)), "only a variable can be set"),
        (lambda g, a, b: g.quantize(b, "nvfp4"), "nvfp4 needs rows of a multiple of 16"),
        (lambda g, a, b: g.add(a, (other := Graph()).scalar(other.handle, 1.0)), "different graphs"),
        (lambda g, a, b: g.optimizer([a], [b]), "cannot take [2, 3] and its gradient [4, 5]"),
        (lambda g, a, b: g.optimizer([a], [a], method=b"lion"), "'lion' is not sgd, adam or adamw"),
        (lambda g, a, b: g.optimizer([a], [a], schedule=b"cosine"), "needs more steps"),
    ],
)
def test_a_mistake_is_named_and_passed_on_and_spoils_nothing(make, words):
    graph = Graph()
    a, b = graph.variable(np.ones((2, 3))), graph.variable(np.ones((4, 5)))
    for attempt in [lambda: make(graph, a, b), lambda: graph.add(a, None), lambda: graph.sum(None, 0)]:
        with pytest.raises(RefusalError, match=re.escape(words)):
            attempt()
    assert graph.read(graph.sum(graph.add(a, a), ALL)) == 12


def test_collectives_and_their_gradients():
    launch = [YOKE, "launch", "-p", 0, "-n", 3, "--", sys.executable, "-m", "api.arrays"]
    assert run(*launch, cwd=ROOT / "tests", env={"YOKE_BUILD": str(BUILD)}).stdout.count("passed") == 3


def test_the_example_learns_alone_and_on_ranks(tmp_path):
    curves = []
    for launch in [[], [YOKE, "launch", "-p", 0, "-n", 4, "--"]]:
        said = run(*launch, BUILD / "examples/train", tmp_path / "net").stdout
        curves.append([float(loss) for loss in re.findall(r"loss (\S+)", said)])
        assert len(curves[-1]) == 7 and curves[-1][0] > 1 and curves[-1][-1] < 0.02
        assert load_file(tmp_path / "net")["2.weight"].shape == (32, 3)
    assert curves[0] == pytest.approx(curves[1], abs=0.01)
