"""Ops that have PyTorch's names, against its own, with seeded shapes, strides and options.

A case draws arrays, and gives one function that runs on either library.
"""

import types

import ml_dtypes
import numpy as np
import pytest
import troupe
from beside_torch import import_or_skip

torch = import_or_skip("torch")
THEIRS = types.SimpleNamespace(
    **{name: getattr(torch, name) for name in dir(torch) if not name.startswith("_")}
    | vars(torch.nn.functional)
    | {"tanh": torch.tanh, "max": torch.amax, "min": torch.amin, "norm": torch.linalg.vector_norm}
)
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


class Draws:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def between(self, low, high):
        return int(self.random.integers(low, high + 1))

    def pick(self, *options):
        return options[self.between(0, len(options) - 1)]

    def shape(self, least_rank=1, least=1):
        return [self.between(least, 5) for _ in range(self.between(least_rank, 4))]

    def reals(self, shape):
        """bf16 holds them exactly, and they differ if there are few."""
        count = int(np.prod(shape))
        return ((self.random.permutation(max(count, 250))[:count] % 250 - 124.5) / 32).reshape(
            shape
        )

    def indices(self, shape, low, high):
        return self.random.integers(low, high, shape)

    def axis(self, shape):
        return self.between(-len(shape), len(shape) - 1)

    def axes(self, shape):
        return self.random.permutation(len(shape))[: self.between(1, len(shape))].tolist()


for name in "sign floor ceil round trunc reciprocal expm1 hardswish isnan".split():
    CASES[name] = lambda d, name=name: ([d.reals(d.shape(0, 0))], lambda t, x: getattr(t, name)(x))
for name, settings in {"leaky_relu": [0.25], "elu": [1.5], "softplus": [2, 5]}.items():

    def activation(d, name=name, settings=settings):
        given = settings[: d.between(0, 2)]
        return [d.reals(d.shape())], lambda t, x: getattr(t, name)(x, *given)

    CASES[name] = activation
for name in "sum mean norm max min var std logsumexp".split():

    def reduction(d, name=name):
        shape = d.shape(least=2)
        shape[0] = min(shape[0], 2)
        options = {"dim": d.axes(shape), "keepdim": d.pick(False, True)}
        if name in ("var", "std"):
            options["correction"] = d.between(0, 1)
        ours = {"max": "amax", "min": "amin"}.get(name, name)
        if name in ("max", "min"):
            options["axis"] = options.pop("dim")
        return [d.reals(shape)], lambda t, x: getattr(t, ours)(x, **options)

    CASES[name] = reduction


@case
def log1p(d):
    return [np.abs(d.reals(d.shape())) / 1024], lambda t, x: t.log1p(x)


@case
def remainder(d):
    shape = d.shape()
    return [d.reals(shape), d.reals(shape[1:])], lambda t, a, b: a % b


@case
def any_and_all(d):
    shape, name = d.shape(least=0), d.pick("any", "all")
    options = {"dim": d.axes(shape), "keepdim": d.pick(False, True)}
    return [d.reals(shape).round() // 2], lambda t, x: getattr(t, name)(x, **options)


@case
def sort(d):
    shape, falls = d.shape(least=0), d.pick(False, True)
    axis, which = d.axis(shape), d.between(0, 1)

    def run(t, x):
        stable = {} if t is troupe else {"stable": True}
        return list(t.sort(x, dim=axis, descending=falls, **stable))[which]

    return [d.reals(shape).round()], run


def places_in(d, shape, axis):
    sizes = [d.pick(size, d.between(0, size)) for size in shape]
    sizes[axis] = d.between(0, 7)
    return d.indices(sizes, 0, shape[axis])


@case
def gather(d):
    axis = d.axis(shape := d.shape())
    return [d.reals(shape), places_in(d, shape, axis)], lambda t, x, i: t.gather(x, axis, i)


@case
def scatter_add(d):
    axis = d.axis(shape := d.shape())
    places = places_in(d, shape, axis)
    arrays = [d.reals(shape), places, d.reals(places.shape)]
    return arrays, lambda t, x, i, values: t.scatter_add(x, axis, i, values)


@case
def index_select(d):
    axis = d.axis(shape := d.shape())
    arrays = [d.reals(shape), d.indices(d.between(0, 7), 0, shape[axis])]
    return arrays, lambda t, x, i: t.index_select(x, axis, i)


def some_index(d, shape, distinct=False):
    """Arrays, and a function that puts their tensors into an index."""
    kinds = [d.pick("array", "array", slice(None), slice(1, None, 2), 0) for _ in shape]
    count = min(shape) if distinct else d.between(0, 3)
    arrays = [
        d.random.permutation(size)[:count] - size * d.between(0, 1)
        if distinct
        else d.indices(d.pick((count,), (2, 1)), -size, size)
        for size, kind in zip(shape, kinds, strict=True)
        if kind == "array"
    ]

    def index(tensors):
        rest = iter(tensors)
        return tuple(next(rest) if kind == "array" else kind for kind in kinds)

    return arrays, index


@case
def reading_by_tensors(d):
    arrays, index = some_index(d, shape := d.shape())
    return [d.reals(shape), *arrays], lambda t, x, *indices: x[index(indices)]


@case
def writing_by_tensors(d):
    arrays, index = some_index(d, shape := d.shape(), distinct=True)
    picked = torch.empty(shape)[index(map(torch.tensor, arrays))].shape

    def run(t, x, values, *indices):
        y = x.transpose(0, -1).clone().transpose(0, -1)
        y[index(indices)] = values
        return y

    return [d.reals(shape), d.reals(picked[d.between(0, 1) :]), *arrays], run


@case
def flip(d):
    axes = d.axes(shape := d.shape(least=0))
    return [d.reals(shape)], lambda t, x: t.flip(x, axes)


@case
def roll(d):
    axes = d.pick(d.axes(shape := d.shape(least=0)), None)
    shifts = [d.between(-9, 9) for _ in axes or [0]]
    return [d.reals(shape)], lambda t, x: t.roll(x, shifts, *[axes] if axes else [])


@case
def stack(d):
    axis = d.axis([*(shape := d.shape(0, 0)), 1])
    return [d.reals(shape), d.reals(shape)], lambda t, a, b: t.stack([a, b, a], axis)


@case
def repeat(d):
    shape = d.shape(least=0)
    counts = [d.pick(0, 1, 1, 2, 2, 3) for _ in range(len(shape) + d.between(0, 1))]
    return [d.reals(shape)], lambda t, x: x.repeat(counts)


@case
def triangles(d):
    name, diagonal = d.pick("tril", "triu"), d.between(-6, 6)
    return [d.reals(d.shape(2, 0))], lambda t, x: getattr(t, name)(x, diagonal)


@case
def masked_fill(d):
    shape = d.shape()
    return [d.reals(shape), d.reals(shape[1:]) > 0], lambda t, x, mask: x.masked_fill(mask, -7)


@case
def pad(d):
    shape, mode = d.shape(2, 3), d.pick("constant", "reflect", "replicate")
    amounts = [d.between(-1, 2) for _ in range(2 * (len(shape) - 1))]
    more = [2.5] if mode == "constant" else []
    return [d.reals(shape)], lambda t, x: t.pad(x, amounts, mode, *more)


@case
def einsum(d):
    sizes = {label: d.between(1, 4) for label in "abcdE"}
    terms = [
        "".join(d.pick(*sizes) for _ in range(d.between(0, 3))) for _ in range(d.between(1, 3))
    ]
    dots = [d.pick([], [2], [3, 1]) if d.between(0, 1) else None for _ in terms]
    arrays = [
        d.reals((more or []) + [sizes[label] for label in term]) / 4
        for term, more in zip(terms, dots, strict=True)
    ]
    equation = ", ".join(
        term if more is None else "..." + term for term, more in zip(terms, dots, strict=True)
    )
    if d.between(0, 2):
        kept = [label for label in sizes if label in equation and d.between(0, 1)]
        equation += " -> " + "".join(d.random.permutation(kept)) + d.pick("", "...")
    return arrays, lambda t, *operands: t.einsum(equation, *operands)


@case
def mse_loss(d):
    shape, how = d.shape(), d.pick("none", "mean", "sum")
    return [d.reals(shape), d.reals(shape)], lambda t, x, y: t.mse_loss(x, y, reduction=how)


@case
def binary_cross_entropy_with_logits(d):
    shape, how = d.shape(), d.pick("none", "mean", "sum")
    arrays = [d.reals(shape) * 16, np.abs(d.reals(shape)) / 4, d.indices(shape[-1], 1, 4)]

    def run(t, x, y, w):
        w = w.to(x.dtype)
        return t.binary_cross_entropy_with_logits(x, y, w, reduction=how, pos_weight=w * 2)

    return arrays, run


@case
def cross_entropy(d):
    rows, classes = d.between(2, 6), d.between(2, 7)
    labels = d.indices(rows, 0, classes)
    labels[0], weighs = 0, d.pick(False, True)
    options = {"reduction": d.pick("none", "mean", "sum"), "label_smoothing": d.pick(0, 0.25)}
    options["ignore_index"] = d.pick(1, -100)

    def run(t, x, y, w):
        loss = t.cross_entropy(x, y, weight=w.to(x.dtype) if weighs else None, **options)
        return loss.loss if t is troupe else loss

    return [d.reals([rows, classes]), labels, d.indices(classes, 1, 4)], run


def sizes(d, axes, low, high):
    several = [d.between(low, high) for _ in range(axes)]
    return d.pick(several, several[0])


def images(d, axes, channels, least=1):
    return d.reals([d.between(1, 3), channels] + [d.between(least, 11) for _ in range(axes)])


def maybe_channels_last(t, x, wanted):
    """A convolution that changes nothing."""
    if not wanted or t is not troupe or x.ndim < 3 or x.ndim > 4:
        return x
    ones = x.group().full([x.shape[1]] + [1] * (x.ndim - 1), 1, x.dtype)
    return (t.conv2d if x.ndim == 4 else t.conv1d)(x, ones, groups=x.shape[1])


for axes in (1, 2):
    for name in (f"conv{axes}d", f"conv_transpose{axes}d"):

        def convolution(d, name=name, axes=axes):
            groups, inputs, outputs = d.pick(1, 1, 2, 3), d.pick(1, 2, 5), d.pick(1, 2, 4, 6)
            kernel = [d.between(1, 4) for _ in range(axes)]
            options = {"stride": sizes(d, axes, 1, 3), "dilation": sizes(d, axes, 1, 2)}
            options |= {"padding": sizes(d, axes, 0, 3), "groups": groups}
            weight = [outputs * groups, inputs]
            if "transpose" in name:
                weight = [inputs * groups, outputs]
                options["output_padding"] = d.between(0, int(np.min(options["stride"])) - 1)
            elif d.between(0, 3) == 0:
                options |= {"stride": 1, "padding": d.pick("same", "valid")}
            x = images(d, axes, inputs * groups, least=7)
            arrays = [d.pick(x, x, x[0]), d.reals(weight + kernel), d.reals([outputs * groups])]
            return arrays[: d.between(2, 3)], lambda t, *x: getattr(t, name)(*x, **options)

        CASES[name] = convolution
    for name in (f"{kind}_pool{axes}d" for kind in ("max", "avg", "adaptive_max", "adaptive_avg")):

        def pool(d, name=name, axes=axes):
            size, options, is_last = sizes(d, axes, 1, 4), {}, d.pick(False, True)
            if "adaptive" not in name:
                options = {"stride": d.pick(None, sizes(d, axes, 1, 3))}
                options["padding"] = d.between(0, int(np.min(size)) // 2)
                options["ceil_mode"] = d.pick(False, True)
                if "max" in name:
                    options["dilation"] = sizes(d, axes, 1, 2)
                else:
                    options["count_include_pad"] = d.pick(False, True)
            if name == "avg_pool2d":
                options["divisor_override"] = d.pick(None, None, 3)
            x = images(d, axes, d.pick(1, 3, 8), least=1 if "adaptive" in name else 7)
            return [x], lambda t, x: getattr(t, name)(
                maybe_channels_last(t, x, is_last), size, **options
            )

        CASES[name] = pool


@case
def conv_of_single_pixels(d):
    axes, inputs, outputs = d.between(1, 2), d.pick(1, 2, 8), d.pick(1, 3, 8)
    x, is_last = images(d, axes, inputs), d.pick(False, True)
    arrays = [x, d.reals([outputs, inputs] + [1] * axes), d.reals([outputs])]
    return arrays, lambda t, x, *rest: getattr(t, f"conv{axes}d")(
        maybe_channels_last(t, x, is_last), *rest
    ).relu()


@case
def interpolate(d):
    axes, is_last = d.between(1, 2), d.pick(False, True)
    mode = d.pick("nearest", "nearest-exact", *(["linear"], ["bilinear", "bicubic"])[axes - 1])
    options = d.pick({"size": sizes(d, axes, 1, 17)}, {"scale_factor": d.pick(0.5, 1.6, 2, 3)})
    if "nearest" not in mode:
        options["align_corners"] = d.pick(False, True)
    return [images(d, axes, d.pick(1, 3, 8), least=2)], lambda t, x: t.interpolate(
        maybe_channels_last(t, x, is_last), mode=mode, **options
    )


@case
def batch_norm(d):
    channels, training, is_last = d.between(1, 5), d.pick(False, True), d.pick(False, True)
    x = d.reals([d.between(2, 4), channels] + [d.between(1, 4) for _ in range(d.between(0, 3))])
    counts = [d.indices(channels, -2, 3), d.indices(channels, 1, 4)]

    def run(t, x, mean, variance, *affine):
        running = [each.to(x.dtype) for each in (mean, variance)]
        y = t.batch_norm(maybe_channels_last(t, x, is_last), *running, *affine, training=training)
        return t.stack([y, *(y * 0 + each.reshape([-1] + [1] * (x.ndim - 2)) for each in running)])

    return [x, *counts] + [d.reals([channels]), d.reals([channels])][: d.between(0, 2)], run


@case
def group_norm(d):
    groups, each, is_last = d.between(1, 3), d.between(2, 3), d.pick(False, True)
    x = images(d, d.between(1, 2), groups * each)
    affine = [d.reals([groups * each]), d.reals([groups * each])][: d.pick(0, 2)]
    return [x, *affine], lambda t, x, *affine: t.group_norm(
        maybe_channels_last(t, x, is_last), groups, *affine, eps=1e-3
    )


@case
def attention(d):
    batch, heads, queries, keys = d.between(1, 3), d.pick(2, 4), d.between(1, 9), d.between(1, 9)
    key_heads, causal, cap = d.pick(heads, 1), d.pick(False, True), d.pick(None, 1.5)
    window = d.pick(None, d.between(1, 5)) if causal else None
    bias, mask = (
        [d.pick(size, size, 1) for size in (batch, heads, queries, keys)][d.between(0, 3) :]
        for _ in range(2)
    )
    arrays = [d.reals([batch, queries, heads, 3]) / 4]
    arrays += [d.reals([batch, keys, key_heads, 3]) for _ in range(2)]

    def run(t, q, k, v, bias, mask):
        if t is troupe:
            options = {"causal": causal, "window": window, "soft_cap": cap}
            return t.attention(q, k, v, bias=bias, mask=mask > 0, **options)
        scores = t.einsum("bqhd,bkhd->bhqk", q, k.expand(-1, -1, heads, -1)) / 3**0.5
        behind = t.arange(queries)[:, None] + keys - queries - t.arange(keys)
        seen = (mask > 0) & ((behind >= 0) & (behind < (window or keys)) | (not causal))
        scores = (cap * t.tanh(scores / cap) if cap else scores) + bias
        weights = t.softmax(scores.masked_fill(~seen, -1e300), -1) * seen
        return t.einsum("bhqk,bkhd->bqhd", weights, v.expand(-1, -1, heads, -1))

    return [*arrays, d.reals(bias), d.indices(mask, 0, 4)], run


def scattered(worker, array, dtype):
    """Its axes lie in reverse, with gaps."""
    whole = np.stack([array.T] * 2, -1)
    return worker.upload(whole.astype(dtype) if array.dtype == float else whole)[..., 1].T


def theirs_of(arrays, function):
    """The result, the weights of its elements, and each floating input's gradient."""
    inputs = [
        torch.tensor(each, requires_grad=each.dtype == float) for each in map(np.array, arrays)
    ]
    result = function(THEIRS, *inputs)
    if not result.requires_grad:
        return result.numpy(), None, []
    weights = torch.cos(torch.arange(result.numel(), dtype=torch.float64)).reshape(result.shape)
    floats = [each for each in inputs if each.requires_grad]
    gradients = torch.autograd.grad(result, floats, weights, materialize_grads=True)
    return result.detach().numpy(), weights.numpy(), [each.numpy() for each in gradients]


def check(inputs, function, wanted, weights, gradients):
    got = function(troupe, *inputs).numpy()
    np.testing.assert_allclose(got, wanted, 1e-12, 1e-12, strict=True)
    if weights is None:
        return
    scale = troupe.replicate(weights, inputs[0].group())
    floats = [each for each in inputs if each.dtype == troupe.f64]

    def weighted(given):
        rest = iter(given)
        return (
            function(troupe, *(next(rest) if x.dtype == troupe.f64 else x for x in inputs)) * scale
        )

    ours = troupe.value_and_grad(weighted, floats).gradients
    for got, gradient in zip(ours, gradients, strict=True):
        np.testing.assert_allclose(got.numpy(), gradient, 1e-10, 1e-10, strict=True)


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_are_pytorchs(worker, name):
    for seed in range(40):
        arrays, function = CASES[name](Draws(seed))
        inputs = [scattered(worker, each, float) for each in arrays]
        check(inputs, function, *theirs_of(arrays, function))


@pytest.mark.parametrize("name", CASES)
def test_narrow_types_are_within_their_rounding_also_when_recorded(worker, name):
    for seed in range(15):
        dtype = [np.float32, np.float16, ml_dtypes.bfloat16][seed % 3]
        arrays, function = CASES[name](Draws(seed))
        wanted = theirs_of(arrays, function)[0]
        inputs = [scattered(worker, each, dtype) for each in arrays]
        results = [function(troupe, *inputs)]

        def send(inputs=inputs, function=function, results=results):
            results.append(function(troupe, *inputs))
            # A recording needs some op, even if the tensors are empty.
            results.append(worker.zeros(1))

        troupe.record(send).run()
        step = 4 * float(ml_dtypes.finfo(dtype).eps)
        # These add up terms that cancel, or round what they have so far.
        sums = name.startswith(("einsum", "conv", "attention", "interpolate", "batch_", "group_"))
        slack = step * np.abs(wanted).max(initial=1) if sums else 1e-6
        # As in PyTorch, a pixel's place is an f32, and the pixels differ by up to 8.
        slack += 8 * float(np.spacing(np.float32(11))) * (name == "interpolate")
        for got in results[:2]:
            np.testing.assert_allclose(got.numpy().astype(float), wanted, step, slack)


@pytest.mark.parametrize("name", CASES)
def test_on_a_group_an_op_is_right_or_says_what_to_do(runtime, name):
    group, split_runs = runtime.world(), 0
    for seed in range(40):
        arrays, function = CASES[name](d := Draws(seed))
        inputs = [troupe.replicate(each, group) for each in arrays]
        wanted = theirs_of(arrays, function)
        check(inputs, function, *wanted)
        if arrays[0].ndim == 0:
            continue
        inputs[0] = troupe.distribute(arrays[0], group, d.axis(arrays[0].shape))
        try:
            check(inputs, function, *wanted)
            split_runs += 1
        except troupe.Error as error:
            assert any(word in str(error) for word in ("replicate", "distribute"))
    assert split_runs > 0


def test_edge_values_are_pytorchs(worker):
    values = np.array(
        [0, -0.0, 0.1, 0.5, 1, -1, 1.5, 2.5, -2.5, 1e30, -1e-30, np.inf, -np.inf, np.nan]
    )
    ours, theirs = worker.upload(values), torch.tensor(values)
    for function in (
        lambda t, x: t.stack([t.floor(x), t.ceil(x), t.round(x), t.trunc(x), t.expm1(x)]),
        lambda t, x: t.stack([t.softplus(x), t.elu(x), t.leaky_relu(x), t.log1p(x)]),
        lambda t, x: x[:9, None] // x[:9],
        lambda t, x: x[:9, None] % x[:9],
        lambda t, x: t.logsumexp(t.stack([x, x]), 0),
        lambda t, x: t.logsumexp(x[None, :0], 1),
        lambda t, x: t.sort(x).values,
        lambda t, x: t.var(x[:9] + 1e8),
        lambda t, x: t.tril(x.repeat(14, 1), -1),
    ):
        wanted = function(THEIRS, theirs).numpy()
        np.testing.assert_allclose(function(troupe, ours).numpy(), wanted, 1e-7, strict=True)
