"""What a user of PyTorch or NumPy types first. Each attempt is right, or explains itself."""

import pickle

import numpy as np
import pytest
import troupe
from beside_torch import import_or_skip

torch = import_or_skip("torch")
RANDOM = np.random.default_rng(0)
ARRAYS = {
    "x": RANDOM.normal(size=(2, 3, 4)).astype(np.float32),
    "m": RANDOM.normal(size=(3, 4)).astype(np.float32),
    "v": RANDOM.uniform(1, 2, 4).astype(np.float32),
    "i": np.array([2, 0, -1]),
    "j": np.array([[0, 3], [1, 1], [2, 0]]),
    "loss": np.array(0.12345, np.float32),
}


def attempts(text):
    return [
        each.strip() for line in text.splitlines() for each in line.split(" | ") if each.strip()
    ]


# `t` is the library. Statements leave their result in `m`.
AS_IN_PYTORCH = attempts("""
    x.ndim | x.dim() | x.numel() | x.size() | x.size(-1) | len(x) | m.tolist() | loss.item()
    f"{loss:.2f}" | f"{loss:8.1e}" | float(loss) | int(i[0]) | bool(loss > 0) | list(m)[1] | x.sum()
    x.sum(1) | x.sum(dim=1) | x.sum(dim=(0, 2)) | x.sum(-1, keepdim=True) | t.sum(x, dim=0)
    x.mean() | x.mean(dim=[1, 2], keepdim=True) | x.std() | x.std(dim=0, unbiased=False) | x.var(-1)
    x.var(dim=1, correction=0) | x.max() | x.min() | x.amax((0, 1)) | x.amin(2) | x.argmax()
    x.argmax(dim=1) | x.argmin(-1, keepdim=True) | x.norm() | x.norm(dim=-1, keepdim=True)
    x.cumsum(1) | x.cumsum(dim=-1) | x.logsumexp(-1) | (x > 0).any() | (x > -1).all(dim=1)
    (x > 0).sum() | (x > 0).float().mean() | x.sort().values
    x.sort(dim=0, descending=True).indices | v.argsort() | x.topk(2).values
    x.topk(2, dim=1).indices | t.topk(v, k=3).indices | x.reshape(-1) | x.reshape(6, 4)
    x.reshape((4, -1)) | m.T.reshape(-1) | x.view(2, -1) | x.flatten() | x.flatten(1)
    x.flatten(0, 1) | x.flatten(start_dim=1) | x.unsqueeze(0) | x.unsqueeze(dim=-1)
    x[:1, :1].squeeze() | x[:1].squeeze(0) | x.permute(2, 0, 1) | m.t() | m.T | x.mT
    x.transpose(1, 2) | t.transpose(x, dim0=0, dim1=2) | t.permute(x, dims=(1, 0, 2))
    x.transpose(0, 2).contiguous().view(-1) | v.expand(3, 4) | m[:, None].expand(-1, 2, -1)
    v.repeat(2) | v.repeat(2, 3) | t.tile(v, (2, 1)) | x.flip(0) | x.flip(1, 2) | x.flip(dims=[2])
    x.roll(1) | t.roll(x, shifts=(1, 2), dims=(0, 2)) | x.split(3, dim=2) | x.split([1, 2], 1)
    x.chunk(2, dim=-1) | x.chunk(2, 1) | x.unbind(1) | t.split(x, [1, 3], dim=2) | t.cat([m, m])
    t.cat((x, x), dim=-1) | t.stack([v, v]) | t.stack([m, m], dim=1) | m.tril()
    t.triu(m, diagonal=1) | x[0] | x[-1, 1:] | x[..., ::2] | x[:, None] | m[i] | x[:, i]
    x[:, :, j] | m[i, i] | x[0, :, i] | x[[0, 1, 1]] | m[[0, 2], [1, -1]] | m[i[:, None], j]
    x[i[1:], :, i[1:]] | m[i[0]] | m[[]] | m[[True, False, True]] | m.gather(1, j)
    t.gather(m, dim=1, index=j) | m.index_select(1, j[0]) | m.scatter_add(1, j, m)
    m.masked_fill(m < 0, float("-inf")) | t.where(m > 0, m, 0) | m[m < 0] = 0 | m[i[:2]] = v
    m[:, [0, 2]] = -1 | m[i[:2]] += 1 | m[m[:, 0] > 0] = v | m[0] = 5 | m.add_(1) | m.mul_(v)
    m.zero_() | m.fill_(2) | m.copy_(v) | m //= 0.5 | m %= 0.75 | x // 0.3 | x % 0.3 | 7 % v
    i // 2 | i % 3 | -x | +x | 2 ** x | x.pow(2) | x.square() | x.abs() | v.sqrt() | v.rsqrt()
    v.log() | v.log1p() | x.exp() | x.sign() | x.floor() | x.round() | x.tanh() | x.sigmoid()
    x.relu() | x.isnan() | v.reciprocal() | (x > 0) ^ (x > 1) | x.eq(x) | t.gt(x, 0)
    x.clamp(min=0) | x.clamp(max=0.5) | x.clamp(-1, 1) | t.clamp(x, min=-1, max=1) | x.clip(0, 1)
    x.softmax(-1) | x.softmax(dim=1) | t.softmax(x, 0) | t.log_softmax(x, dim=1) | m @ v | m.mm(m.T)
    x.matmul(v) | t.bmm(x, x.mT) | t.einsum("bij,j->bi", x, v) | t.einsum("ij,ij", [m, m])
    x.double() | x.long() | x.half() | x.bool() | i.float() | x.to(t.float64) | i.type_as(x)
    x.clone() | x.detach() | x.dtype == t.float32 | i.dtype == t.long
    x.sort(0)[0] | x.topk(1)[-1] | v.argsort(stable=True)
""")
AS_IN_NUMPY = attempts("""
    x.sum(axis=(0, 1)) | x.mean(axis=0, keepdims=True) | x.sum(keepdims=True) | x.max(axis=1)
    x.min(axis=(1, 2)) | x.std(ddof=0) | t.var(x, axis=1, ddof=1) | t.max(x, axis=-1, keepdims=True)
    t.argmax(x, axis=2) | t.any(x > 1, axis=0) | x.cumsum(axis=0) | x.ravel() | x.copy()
    x.astype(t.int32) | x.transpose() | x.transpose(2, 0, 1) | m.transpose((1, 0))
    x.swapaxes(0, 1) | t.expand_dims(v, axis=0) | t.concatenate([m, m], axis=1) | t.split(v, 2)
    t.flip(x, axis=1) | t.roll(v, -1) | t.triu(m, k=1) | t.clip(x, a_min=0, a_max=None)
    t.multiply(m, v) | t.power(v, 3) | t.mod(x, 2) | x[::-1, :, ::-2] | m[np.array([2, 2])]
    m[np.eye(3, 4) > 0] | x[::-1, [0, 1]]
    m[np.array(1)]
""")
EXPLAINED = {
    "t.tensor([1, 2])": "worker.upload",
    "t.array([1, 2])": "worker.upload",
    "t.from_numpy(v)": "worker.upload",
    "t.zeros(3)": "worker.zeros",
    "t.ones((2, 3))": "worker.full",
    "t.arange(5)": "worker.arange",
    "t.randn(2, 3)": "Normal",
    "t.zeros_like(x)": "empty_like",
    "t.manual_seed(0)": "runtime.seed",
    "t.cuda.is_available()": "gpu_count",
    "t.no_grad()": "value_and_grad",
    "t.nn.Linear(2, 3)": "function of its weights",
    "t.optim.AdamW": "DataParallel",
    "t.save(x, 'file')": "save_safetensors",
    "t.dot(v, v)": "a @ b",
    "t.allclose(x, x)": "numpy",
    "t.sofmax(x)": "softmax",
    "t.layernorm(x)": "layer_norm",
    "loss.backward()": "value_and_grad",
    "x.requires_grad_()": "value_and_grad",
    "x.grad": "value_and_grad",
    "x.cpu()": "numpy",
    "x.cuda()": "x.to.worker",
    "x.device": "x.worker",
    "x.shap": "shape",
    "x.gelu()": "troupe.gelu",
    "x.nonzero()": "depends on the values",
    "x.masked_fill_(x > 0, 0)": "x.mask. = value",
    "x.repeat_interleave(2)": "index_select",
    "x.repeat(2, axis=0)": "tile",
    "m.repeat(2)": "a count for each",
    "x.max(1)": "axis=",
    "x.max(dim=1)": "max_with_position",
    "t.min(x, dim=1)": "argmin",
    "x.norm(2)": "axis=",
    "x.norm(p=1)": "Euclidean",
    "x.cumsum()": "needs an axis",
    "x.sum(axis=0, dim=1)": "twice",
    "x.topk(2, largest=False)": "-x",
    "t.split(x, 2, dim=2)": "number of parts",
    "t.attention(m, m, m, attn_mask=m)": "bool mask=",
    "t.mse_loss(m, v)": "target",
    "t.pad(m, (1, 1), 'edge')": "replicate",
    "x[x > 0]": "masked_fill",
    "m[[0.5]]": "integers",
    "m[[True, False]]": "does not fit",
    "m[[0, 3]] = 1": "index 3",
    "m[i[:1], i[:1] - 7].numpy()": "index -5",
    "m.var(False)": "correction=0",
    "t.stack(x)": "list",
    "m.T.view(-1)": "contiguous",
    "m.T.reshape(-1)[0] = 1": "copy that a reshape",
    "x + i[0]": "cast",
    "i // 0": "divided by 0",
    "i.mean()": "cast",
    "f'{x:.2f}'": "one element",
}


def outcome(attempt, library, make):
    names = {name: make(array.copy()) for name, array in ARRAYS.items()} | {"t": library, "np": np}
    try:
        code = compile(attempt, "attempt", "eval")
    except SyntaxError:
        exec(attempt, names)
        return names["m"]
    return eval(code, names)


def assert_alike(got, wanted):
    if isinstance(wanted, list | tuple):
        for each in zip(got, wanted, strict=True):
            assert_alike(*each)
    elif isinstance(got, troupe.Tensor):
        np.testing.assert_allclose(got.numpy(), np.asarray(wanted), 2e-6, 2e-6, strict=True)
    else:
        assert got == wanted


@pytest.mark.parametrize("attempt", AS_IN_PYTORCH)
def test_as_in_pytorch(worker, attempt):
    assert_alike(outcome(attempt, troupe, worker.upload), outcome(attempt, torch, torch.tensor))


@pytest.mark.parametrize("attempt", AS_IN_NUMPY)
def test_as_in_numpy(worker, attempt):
    assert_alike(outcome(attempt, troupe, worker.upload), outcome(attempt, np, np.asarray))


@pytest.mark.parametrize("attempt", EXPLAINED)
def test_what_is_missing_says_what_to_write(worker, attempt):
    kinds = (AttributeError, TypeError, IndexError, troupe.Error)
    with pytest.raises(kinds, match=EXPLAINED[attempt]):
        outcome(attempt, troupe, worker.upload)


def test_a_function_that_takes_their_keywords_keeps_its_help_and_its_name():
    assert "causal" in troupe.attention.__doc__
    assert pickle.loads(pickle.dumps(troupe.sum)) is troupe.sum


def test_a_write_through_an_index_that_is_a_view_elsewhere_is_not_lost(worker):
    x, one = worker.upload(np.ones((3, 2), np.float32)), worker.upload(np.array(1))
    for part in (x[::-1], x[one], x[one, ::-1]):
        with pytest.raises(troupe.Error, match="a copy that stands for a view"):
            part[0] = 5
    row = x[one]
    x[one] += 3
    one += 1
    row /= 2
    assert row.tolist() == [2, 2]
    picked = x[[1, 0]]
    picked += 1
    assert x.tolist() == [[1, 1], [2, 2], [1, 1]] and picked.tolist() == [[3, 3], [2, 2]]
