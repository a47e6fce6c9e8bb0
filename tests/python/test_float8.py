"""The 8-bit floats, beside ml_dtypes and PyTorch."""

import ml_dtypes
import numpy as np
import pytest
import troupe
from beside_torch import import_or_skip

TYPES = [(troupe.e4m3, ml_dtypes.float8_e4m3fn), (troupe.e5m2, ml_dtypes.float8_e5m2)]
NOT_COMPARABLE = ("empty_like", "from_torch")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("dtype", "numpy_type"), TYPES)
def test_every_half_is_cast_as_ml_dtypes_casts_it(worker, dtype, numpy_type):
    for half in (np.float16, ml_dtypes.bfloat16):
        given = np.arange(2**16, dtype=np.uint16).view(half)
        wanted = given.astype(np.float32).astype(numpy_type).astype(np.float32)
        narrow = troupe.cast(worker.upload(given), dtype)
        assert narrow.numpy().dtype == numpy_type
        np.testing.assert_array_equal(narrow.numpy().astype(np.float32), wanted)
        np.testing.assert_array_equal(narrow.float().numpy(), wanted)


def test_an_upload_refuses_what_does_not_fit(worker):
    assert worker.upload([0.3, -448], troupe.e4m3).float().tolist() == [0.3125, -448]
    with pytest.raises(troupe.Error, match="does not fit in e4m3"):
        worker.upload([500.0], troupe.e4m3)


@pytest.mark.parametrize("is_split", [False, True])
def test_no_op_takes_them_for_integers(runtime, worker, is_split):
    wide = worker.upload(np.array([[-1.5, 0.25], [3.5, np.nan], [-0.5, 1]], np.float32))
    places = worker.upload(np.array([[1, 0], [0, 0], [1, 1]]))
    if is_split:
        wide, places = (troupe.distribute(x, runtime.world(), 0) for x in (wide, places))
    narrow, compared = troupe.cast(wide, troupe.e4m3), set()
    for name, op in vars(troupe).items():
        if isinstance(op, type) or not callable(op) or name[0] == "_" or name in NOT_COMPARABLE:
            continue
        for rest in ([], [0], [1], [0, 1], [1, places], [places], ["same"], [[1, 1]]):

            def result(x, op=op, rest=rest):
                x = x.clone()
                got = op(x, *(x if isinstance(each, str) else each for each in rest))
                return troupe.cast(got[0] if isinstance(got, tuple) else got, troupe.f32).numpy()

            try:
                got = result(narrow)
            except (troupe.Error, TypeError):
                continue
            np.testing.assert_array_equal(got, result(wide), f"{name}, {rest}")
            compared.add(name)
    assert {"clone", "transpose", "gather"} <= compared


def test_a_scaled_product_is_near_the_exact_one(worker):
    random = np.random.default_rng(0)
    x, weight = (random.normal(size=(rows, 64)).astype(np.float32) for rows in (9, 32))
    (a, scale_a), (b, scale_b) = (troupe.quantize(worker.upload(each)) for each in (x, weight))
    got = troupe.scaled_matmul(a, b.T, scale_a, scale_b, dtype=troupe.f32).numpy()
    assert 0.01 < np.linalg.norm(got - x @ weight.T) / np.linalg.norm(x @ weight.T) < 0.05


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2"])
def test_they_pass_to_and_from_pytorch(backend, worker, tmp_path, name):
    torch, files = import_or_skip("torch"), import_or_skip("safetensors.torch")
    given = torch.linspace(-3, 3, 12, device="cuda" if backend.name == "cuda" else "cpu")
    given = given.to(getattr(torch, name))
    shared = troupe.from_dlpack(worker, given)
    assert shared.float().tolist() == given.float().tolist()
    assert torch.from_dlpack(shared).dtype == given.dtype
    troupe.save_safetensors(tmp_path / "x", {"x": shared})
    assert files.load_file(tmp_path / "x")["x"].float().tolist() == given.float().tolist()


def test_an_imported_model_trains_as_in_bf16(runtime, worker):
    torch = import_or_skip("torch")
    torch.manual_seed(0)
    nn, rows = torch.nn, torch.randn(64, 32)
    module = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32), nn.Linear(32, 3))
    model = troupe.from_torch(module, (rows,))

    def train(**options):
        trainer = troupe.DataParallel(
            runtime.world(),
            model.parameters(),
            lambda weights, x: ((model(weights, x)[0].float() - x[0][:, :3]) ** 2).sum(axis=1),
            compute=troupe.bf16,
            **options,
        )
        losses = []
        for _ in range(20):
            trainer.step(troupe.shard(trainer.group, [worker.upload(rows.numpy())]), 0.02)
            losses.append(trainer.take_loss().get())
        return losses, [(each.outputs, each.in_8_bits) for each in trainer.fp8_products()]

    (wanted, _), (got, choices) = train(), train(fp8=True, fp8_least_size=16)
    assert choices == [(3, False), (64, True), (32, True)]
    assert got != wanted
    assert got[-1] < got[0] / 3
    np.testing.assert_allclose(got, wanted, rtol=0.1)
