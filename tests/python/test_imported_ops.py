"""Each entry of the importer's table of ops, and its rewrites, beside PyTorch."""

import numpy as np
import pytest
import troupe
from beside_torch import import_or_skip

torch = import_or_skip("torch")
F = torch.nn.functional

# x is [batch, 4, 6, 6], y is [6, 6], and i is [batch, 4] of 0 to 3.
FAMILIES = {
    "arithmetic": """
        torch.add(x, y, alpha=2); 3 - x; x / y; i / 3; i * 0.5 + 1; i // 3; i % 3 - i.fmod(-3)
        torch.div(x, y, rounding_mode="trunc"); torch.div(i - 2, 3, rounding_mode="floor")
        x.maximum(y) - torch.min(x, y); i**2; 2**x; x.abs() ** y; x.square()
        x.addcmul(y, x, value=2); x.addcdiv(x, y); x.lerp(y, 0.3); x.clamp(-1, 0.5); x.clamp(min=y)
        i.clamp(max=2); torch.where(x > 0, 1, 0); torch.where(x > 0, 2.0, y)
        x.masked_fill(y > 0, -torch.inf); (x.detach() / (y > 0)).log().nan_to_num(1, 2, 3)
        (x > 0) + (y > 0); (x > 0) * (y > 0); x.float() + y; x.long(); i.bool(); i.int() * i
        x.type_as(i); x.sign() * x.floor() * x.round()
        x.exp2() + x.tan() + x.expm1() + y.abs().log10() + y.abs().log1p(); (i + 1).log2(); i.sin()
        (i == 1.5) | (i.int() < i) | (i >= 2.5); (x > y) ^ ~(x <= 0); x.isnan() | x.isinf()
        i.isfinite(); torch.logical_and(i, i - 1)
        x.shape[0] ** 0.5 * x / (x.shape[0] // 2 + x.numel() % 5)
    """,
    "activations": """
        x.maximum(x.detach()) + torch.min(2 * x.detach(), 2 * x); x.clone().normal_(2, 0)
        F.gelu(x, approximate="tanh"); F.leaky_relu(x, 0.2); F.elu(x, 2); F.selu(x)
        F.softplus(x, 2); F.logsigmoid(x); F.mish(x); F.hardtanh(x); F.relu6(4 * x)
        F.hardsigmoid(2 * x); F.hardswish(2 * x); F.threshold(x, 0.5, 2); F.prelu(x, y[0, :4])
        F.glu(x, 1); x.softmax(1); x.log_softmax(-2); F.dropout(x, 0.5, False); F.dropout2d(x, 1.0)
    """,
    "making": """
        torch.zeros_like(x, dtype=torch.long); x.new_full((x.shape[0], 2), 3); torch.full_like(i, 2)
        torch.arange(1, x.shape[0] * 2, 0.5); torch.linspace(0, 1, 5); torch.eye(3, 4)
        torch.tensor([1.5, 2]) * x[..., :2]; x.detach() * x; torch.rand_like(x) < 1
        torch.empty_like(x).bernoulli_(1.0); torch.randn(2, x.shape[0]).isfinite()
    """,
    "views": """
        x.mT.reshape(-1, 9); x.flatten(1, 2); x.unflatten(1, (2, -1)); x[:, :1].squeeze(); y.T
        y.expand_as(x); x.movedim((0, 1), (2, 0)); x[1:, -3:9, ::2, 4:2]; x.narrow(2, -4, 3)
        x[:, -1]; x.split(4, 2)[1]; x.split([1, 3], 1)[1]; x.chunk(3, 1)[1]; x.unbind(1)[2]
        x.unfold(2, 3, 2); x.slice_scatter(x[:, :2] * 2, 1, 1, 3); x.select_scatter(x[:, 0], 1, -1)
        torch.cat([x[:, :, 0, 0], i, torch.empty(0)], 1); torch.stack([y, y.T], -1); y.tile(2)
        x.repeat_interleave(2, 1); y.repeat_interleave(2); x.flip(1, 3); x.roll((1, -2), (1, 2))
        x.triu(1); F.pad(x, (1, -2), value=3); F.pad(x, (1, 2, 2, 0), "reflect")
        F.pad(x, (1, 2, 0, 3), "circular"); F.pad(x, (2, 2, 1, 1), "replicate"); x.diff(2, 2)
        torch.meshgrid(y[0], y[1, :3], indexing="xy")[1]; torch.broadcast_tensors(y[:, :1], x)[0]
    """,
    "indexing": """
        x[:, :, i[0] - 2]; x[:, i[0], :, i[1]]; y[i, i[:, :1]]; F.embedding(i, y, padding_idx=1)
        y.index_select(1, i[0]); y.gather(1, i); y.take_along_dim(i[:1], 1); F.one_hot(i, 5)
        y.index_put((i[0],), y[:4], accumulate=True); y.index_add(1, i[0], y[:, :4], alpha=2)
        y.index_fill(0, i[0], 3); y.index_copy(0, i[0].argsort(), y[2:]); y.scatter(1, i, 5)
        y.scatter(0, i.argsort(dim=0, stable=True), x[:, :, 0, 1] * 2)
        y.scatter_add(1, i, x[:, :, 0, 0]); x.index_put((x > 0,), x.new_tensor(7))
    """,
    "reductions": """
        x.sum((1, 3), True); (x > 0).sum(); x.mean(-1); i.cumsum(1, dtype=torch.float64)
        x.logsumexp(1); i.any(1); (x > -9).all(); x.max(); x.max(1).indices; x.min(2, True).values
        x.argmin(); (x - x.detach() + x.detach().round()).amax((1, 2)); i.amin(1); x.argmax(1, True)
        x.var(1, unbiased=False); x.std((2, 3), correction=2); torch.var_mean(x, 1)[1]
        x.norm(dim=1); x.norm(1, (2, 3)); x.norm(3); x.norm(torch.inf, -1); F.normalize(x)
        x.topk(2, 1).values; x.topk(2, largest=False).indices; x.sort(1, True).values
        F.cosine_similarity(x, y, -1); F.mse_loss(x, x * y); F.l1_loss(x, x * y, reduction="sum")
        F.cross_entropy(x[..., 0].mT, i, y[0].abs().detach(), ignore_index=2, label_smoothing=0.1)
        F.binary_cross_entropy_with_logits(x, (x * y).sigmoid(), reduction="none")
        F.nll_loss(x[..., 0].mT, i, y[0].abs().detach(), ignore_index=2); F.nll_loss(y[:4], i[0])
        F.cross_entropy(x[:2], (x * y)[:2].softmax(1), y[0, :4].abs().detach(), label_smoothing=0.1)
        F.smooth_l1_loss(x, x * y, beta=0.5); F.huber_loss(x, x * y, "none", 2.0)
        F.kl_div(x, y.exp() * x.exp(), reduction="sum"); F.kl_div(x, x * y, log_target=True)
    """,
    "layers": """
        x @ y; y.mv(y[0]); y[0].dot(y[1]); y[0].outer(y[1]); i @ i.T
        y.addmm(y, y, beta=0.5, alpha=2); y.baddbmm(x[0], x[1], beta=0)
        torch.einsum("bcij,jk->bik", x, y); F.layer_norm(x, (6, 6), y, y); F.rms_norm(x, (6,), y[0])
        torch._weight_norm(x[0], x[1, :, :1, :1], 0)
        F.scaled_dot_product_attention(x[:, :, :4], x, x[..., :3], is_causal=True)
        F.scaled_dot_product_attention(x[:, 0], x[:, 1], x[:, 2], y)
        F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], y > -1, enable_gqa=True)
        F.conv1d(x[:, 0], y[..., None], y[0], 2, 1)
        F.conv_transpose1d(x[:, 0], y[:, None], groups=3); F.max_pool1d(x[:, 0], 2)
        F.avg_pool1d(x[:, 0], 3, 2, 1, True, False); F.avg_pool2d(x, (2, 3))
        F.adaptive_max_pool2d(x, (4, 3)); F.adaptive_avg_pool1d(x[:, 0], 4); F.instance_norm(x)
        F.interpolate(x, (9, 4), mode="bicubic"); F.interpolate(x[:, 0], scale_factor=2)
        F.pixel_shuffle(x, 2); F.pixel_unshuffle(x, 3); F.unfold(x, (2, 3), (2, 1), 1, (1, 2))
        torch.gru_cell(x[:, 0, 0, :2], x[:, 1, 0, :2], y[:, :2], y[:, 2:4], y[0], y[1])
        torch.rnn_tanh(x[0], x[:1, :, 0], [y, y.T], False, 1, 0, False, False, True)[0]
    """,
}


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, y, i):
        return self.function(x, y, i)


def drawn(rows):
    x, y = (torch.randn(shape, dtype=torch.float64) for shape in ([rows, 4, 6, 6], [6, 6]))
    return x, y, torch.randint(4, (rows, 4))


def check(worker, function, labels=()):
    torch.manual_seed(0)
    rows = {0: torch.export.Dim.AUTO}
    model = troupe.from_torch(Calling(function), drawn(3), dynamic_shapes=[rows, None, rows])
    given = drawn(5)
    ours = [worker.upload(each.numpy()) for each in given]
    floats = [each.clone().requires_grad_() for each in given[:2]]
    wanted = function(floats[0].clone(), floats[1].clone(), given[2])
    weights = model.weights(worker)
    for number, (got, theirs) in enumerate(zip(model(weights, ours), wanted, strict=True)):
        label = labels[number] if labels else str(number)
        own = theirs.detach().numpy()
        np.testing.assert_allclose(got.numpy(), own, 1e-6, 1e-6, err_msg=label, strict=True)
    assert all((a.numpy() == b.numpy()).all() for a, b in zip(ours, given, strict=True))

    factors = {at: torch.randn_like(each) for at, each in enumerate(wanted) if each.requires_grad}

    def total(outputs, convert):
        return sum((outputs[at] * convert(each)).double().sum() for at, each in factors.items())

    gradients = troupe.value_and_grad(
        lambda own: total(
            model(weights, [*own, ours[2]]), lambda each: worker.upload(each.numpy())
        ),
        ours[:2],
    ).gradients
    theirs = torch.autograd.grad(total(wanted, torch.clone), floats, materialize_grads=True)
    for got, gradient in zip(gradients, theirs, strict=True):
        np.testing.assert_allclose(got.numpy(), gradient.numpy(), 1e-5, 1e-5)
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_values_types_and_gradients_are_pytorchs(worker, family):
    cases = [
        each.strip() for line in FAMILIES[family].strip().splitlines() for each in line.split(";")
    ]
    check(worker, eval(f"lambda x, y, i: [{', '.join(cases)}]"), cases)


def test_a_write_reaches_just_the_tensors_that_it_does_in_pytorch(worker):
    def function(x, y, i):
        x[:, 1] *= 2
        whole = x + y
        view, copy, same = (
            whole.flatten(2),
            whole.mT.reshape(-1, 36),
            whole.to(x.dtype).contiguous(),
        )
        packed, times_one = whole.mT.contiguous(), whole * 1
        view[:, 0, 3:] = x[:, 0, 0, :1]
        copy += 1
        packed[whole > 0] = 3
        whole.transpose(1, 2)[:, 2].masked_fill_(y[0] > 0, 5)
        with torch.no_grad():
            constant = whole.sin()
        zeros = torch.zeros_like(i)
        zeros[:, i[0]] = 4
        return [whole, copy, same, packed, times_one, constant * x, zeros, (x * 3).relu_()]

    check(worker, function)


def attended(x, mask):
    return F.scaled_dot_product_attention(x, x.sin(), x.cos(), mask)


def test_masks_that_are_nearly_causal_stay_as_they_are(worker):
    def function(x, y, i):
        at = torch.arange(6)
        query, ones = at[:, None], torch.ones(6, 6, dtype=torch.bool)
        masks = [at <= query, query + 1 > at, at >= query, at <= query + 1, at + 1 >= 2, at >= 0]
        masks += [(at <= query) & (at > query - 3), (at <= query) | (y > 0), at[1:2] <= query + 1]
        masks += [ones.tril(), ones.tril(1), ones.triu(), at.flip(0) <= query, at + at <= query]
        return [attended(x, mask.expand(6, 6)) for mask in masks]

    check(worker, function)


def test_layers_that_are_nearly_troupes_own_stay_as_they_are(worker):
    def turned(x, angles, first=3):
        table = torch.cat([angles, angles], -1)
        crossed = torch.cat([-x[..., first:], x[..., :first]], -1)
        return x * table.cos().unsqueeze(1) + crossed * table.sin().unsqueeze(1)

    def function(x, y, i):
        positions, rates = x[:, 0, 0], y[0, :3]
        product = (rates[None, :, None].expand(x.shape[0], -1, 1) @ positions[:, None]).transpose(
            1, 2
        )
        results = [turned(x, positions[..., None] * rates), turned(x, product)]
        results += [turned(x, product, first=2), turned(x, x[:, 0, :, :3] * rates)]
        for axis, other in ((-1, x), (2, x), (-1, x + 1)):
            scale = torch.rsqrt(x.pow(2).mean(axis, keepdim=True) + 0.1)
            results += [y[0] * (other * scale), y * (other * scale)]
        for axis in (1, 2):
            k = x[:, :2].unsqueeze(axis).expand(-1, 2, 2, 6, 6).reshape(-1, 4, 6, 6)
            results.append(F.scaled_dot_product_attention(x, k, k))
        return results

    check(worker, function)
