"""Modules that PyTorch exports, beside its results. scripts/test_with_torch.sh installs it."""

import functools
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import troupe
from beside_torch import import_or_skip

transformers, torch = import_or_skip("transformers"), import_or_skip("torch")
architectures = import_or_skip("architectures")
nn, leaves = torch.nn, torch.utils._pytree.tree_leaves
ROOT = Path(__file__).parents[2]
EXAMPLES = Path(troupe.__file__).parents[2] / "examples"


@functools.cache
def imported(name):
    module, inputs = architectures.architecture(name)
    return module, inputs, troupe.from_torch(module, inputs(2))


@pytest.fixture(scope="module")
def four(backend):
    with troupe.Runtime(4, backend=backend) as runtime:
        yield runtime


def uploaded(worker, tensors):
    return [worker.upload(each.numpy()) for each in tensors]


def assert_near(ours, theirs, share):
    theirs = theirs.detach().numpy()
    assert ours.shape == theirs.shape
    np.testing.assert_allclose(ours.astype(float), theirs, 0, share * np.abs(theirs).max())


@pytest.mark.parametrize("name", architectures.ARCHITECTURES)
def test_outputs_and_gradients_match_at_other_sizes(worker, name):
    module, inputs, model = imported(name)
    given, weights = inputs(3), model.weights(worker).all()
    x, wanted = uploaded(worker, given.values()), leaves(module(**given))
    assert list(model.parameters()) == [own for own, _ in module.named_parameters()]
    for ours, theirs in zip(model(weights, x), wanted, strict=True):
        assert_near(ours.numpy(), theirs, 1e-5)
    assert_near(model(model.weights(worker, troupe.bf16), x)[0].numpy(), wanted[0], 0.08)

    factors, names = torch.randn_like(wanted[0]), list(model.parameters())
    module.zero_grad()
    (wanted[0] * factors).sum().backward()
    gradients = troupe.value_and_grad(
        lambda own: (
            model(weights | dict(zip(names, own, strict=True)), x)[0]
            * worker.upload(factors.numpy())
        ),
        [weights[each] for each in names],
    ).gradients
    theirs = [each.grad if each.grad is not None else each * 0 for each in module.parameters()]
    ours = np.concatenate([each.numpy().ravel() for each in gradients])
    assert_near(ours, torch.cat([each.ravel() for each in theirs]), 2e-5)


def test_a_llama_sends_troupes_own_ops(worker):
    _, inputs, model = imported("llama")
    weights, x = model.weights(worker, troupe.bf16), uploaded(worker, inputs(2).values())
    worker.set_profiling(True)
    model(weights, x)
    sent = {each.name for each in worker.take_profile()}
    worker.set_profiling(False)
    assert {"rms_norm", "rotary", "attention"} <= sent
    assert not sent & {"pow", "cos", "concatenate", "clone", "logical_and", "cumsum", "less_equal"}


def next_token_losses(outputs, others):
    return troupe.cross_entropy(outputs[0], others[0]).loss


@pytest.mark.parametrize(
    "layout",
    [
        {"shard_weights": True},
        {"stages": 4},
        {
            "stages": 2,
            "tensor_workers": 2,
            "distribute": {
                "*q_proj.weight": troupe.Split(0, unit=16),
                "*o_proj.weight": troupe.Split(1, unit=16),
            }
            | {"*up_proj.weight": 0, "*gate_proj.weight": 0, "*down_proj.weight": 1},
        },
    ],
)
def test_training_on_a_layout_gives_pytorchs_weights(four, layout):
    model, (module, inputs) = imported("qwen3")[2], architectures.architecture("qwen3")
    trained = architectures.architecture("qwen3")[0]
    layers = model.layers(["model.layers.*", "lm_head"], next_token_losses)
    trainer = troupe.DataParallel(
        four.world(), model.parameters(), layers, buffers=model.buffers(), **layout
    )
    optimiser = torch.optim.SGD(module.parameters(), 0.1, momentum=0.9)
    for rows in (5, 5, 3, 5):
        given, labels = inputs(rows), architectures.tokens(rows)
        batch = uploaded(four.worker(0), [*given.values(), labels])
        trainer.step(troupe.shard(trainer.group, batch), 0.1)
        optimiser.zero_grad()
        nn.functional.cross_entropy(module(**given).logits.transpose(1, 2), labels).backward()
        optimiser.step()
    trained.load_state_dict(model.state_dict(trainer))
    torch.testing.assert_close(trained.state_dict(), module.state_dict())


@pytest.mark.parametrize(
    "layout", [{"whole_batch": True}, {"tensor_workers": 4, "distribute": {"*.0.convolution.*": 0}}]
)
def test_batch_norm_in_training_updates_its_buffers_on_a_group(four, layout):
    module, inputs = architectures.architecture("resnet")
    model = troupe.from_torch(module.train(), inputs(2))
    trainer = troupe.DataParallel(
        four.world(),
        model.parameters(),
        lambda weights, shard: model(weights, shard)[1].sum(axis=(1, 2, 3)),
        buffers=model.buffers(),
        **layout,
    )
    optimiser = torch.optim.SGD(module.parameters(), 0.01, momentum=0.9)
    for given in map(inputs, (6, 6, 6)):
        trainer.step(troupe.shard(trainer.group, uploaded(four.worker(0), given.values())), 0.01)
        optimiser.zero_grad()
        (module(**given)[1].sum() / 6).backward()
        optimiser.step()
    torch.testing.assert_close(model.state_dict(trainer), dict(module.state_dict()))


def test_a_server_answers_each_request_and_refuses_dropout(runtime, worker):
    module, inputs, model = imported("bert")
    with model.serve(runtime.workers(), model.weights(worker), max_batch=4) as server:
        given = inputs(2)
        answers = [server.submit([each[[i]].numpy() for each in given.values()]) for i in (0, 1)]
        assert_near(np.concatenate([each.get()[0] for each in answers]), module(**given)[0], 1e-5)
    config = architectures.TEXT | {"hidden_dropout_prob": 0.0}
    training = troupe.from_torch(architectures.made("bert", **config).train(), inputs(2))
    with pytest.raises(troupe.Error, match="drops elements at random"):
        training.serve([worker], training.weights(worker))


def test_bad_use_is_named(worker, tmp_path):
    _, inputs, model = imported("gpt2")
    weights, (ids, mask) = model.weights(worker), uploaded(worker, inputs(3).values())
    with pytest.raises(troupe.Error, match="axis 0 of attention_mask"):
        model(weights, [ids, mask[:2]])
    with pytest.raises(troupe.Error, match=r"write transformer\.h\.\*"):
        model.layers("transformer.h", next_token_losses)
    odd = nn.Sequential(nn.Conv3d(1, 1, 1), nn.ReLU(), nn.MaxPool3d(1))
    with pytest.raises(troupe.Error, match=r"(?s)aten\.conv3d\.default, in 0.*max_pool3d.*, in 2"):
        troupe.from_torch(odd, torch.zeros(2, 1, 2, 2, 2))
    torch.save(odd.state_dict(), tmp_path / "weights.pt")
    with pytest.raises(troupe.Error, match="from torch.save"):
        troupe.import_model(tmp_path / "weights.pt")


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.calls = function, torch.zeros(1)

    def forward(self, x):
        return self.function(self, x)


class Reversing(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x * 1)
    backward = staticmethod(lambda _, gradient: -gradient)


def written_without_gradient(_, x):
    y = x * 1
    with torch.no_grad():
        y.mul_(2)
    return y


def test_a_gradient_that_would_differ_from_the_modules_is_an_error(worker, tmp_path):
    x, reverse = torch.ones(2, 2), Reversing.apply
    program = torch.export.export(Calling(lambda _, x: x * x.detach()), (x,))
    torch.export.save(program.run_decompositions(), tmp_path / "decomposed.pt2")
    for model, value, cause in [
        (troupe.import_model(tmp_path / "decomposed.pt2"), 1, "run_decompositions"),
        (troupe.from_torch(Calling(lambda _, x: reverse(x)), x), 1, "backward method of Reversing"),
        (troupe.from_torch(Calling(written_without_gradient), x), 2, "stop_gradient"),
    ]:
        assert model({}, uploaded(worker, [x]))[0].tolist() == [[value] * 2] * 2
        with pytest.raises(troupe.Error, match=cause):
            troupe.value_and_grad(lambda own, model=model: model({}, own)[0], uploaded(worker, [x]))


def test_what_an_export_passes_over_in_silence_is_an_error(worker):
    x = torch.ones(2, 2)
    for branching in (
        lambda _, x: x * 2 if x.shape[0] > 1 else x,
        lambda _, x: x if x.size(0) == 1 else -x,
    ):
        model = troupe.from_torch(Calling(branching), x)
        assert model({}, worker.zeros((3, 2)))[0].shape == (3, 2)
        with pytest.raises(troupe.Error, match="axis 0 of x has the size 1, for which"):
            model({}, worker.zeros((1, 2)))
    with pytest.raises(troupe.Error, match="writes its attribute calls"):
        troupe.from_torch(Calling(lambda own, x: x * own.calls.add_(1)), x)
    with pytest.raises(troupe.Error, match="return_indices"):
        troupe.from_torch(nn.MaxPool1d(2, return_indices=True), x)


def test_a_single_f32_keeps_its_range_beside_f16(worker):
    module = Calling(lambda _, x: (x / x.float().sum(), x / 1000 * (x.float().sum() / 1e3)))
    x = torch.tensor([1e4, 2e4, 3e4, 4e4]).half()
    for ours, theirs in zip(
        troupe.from_torch(module, x)({}, uploaded(worker, [x])), module(x), strict=True
    ):
        np.testing.assert_array_equal(ours.numpy(), theirs.numpy(), strict=True)


def test_a_pretrained_encoder_gives_its_own_embeddings():
    name, texts = (
        "sentence-transformers/all-MiniLM-L6-v2",
        ["A man plays.", "The price of oil fell."],
    )
    download = runpy.run_path(ROOT / "tests/examples/downloads.py")["download_or_none"]
    if not download(name, ["model.safetensors", "tokenizer.json"]):
        pytest.skip("there is no network")
    given = transformers.AutoTokenizer.from_pretrained(name)(
        texts, padding=True, return_tensors="pt"
    )
    hidden = transformers.AutoModel.from_pretrained(name)(**given)[0]
    wanted = nn.functional.normalize((hidden * given["attention_mask"][..., None]).sum(1))
    assert_near(
        runpy.run_path(ROOT / "python/examples/embed.py")["embed"](name, texts), wanted, 1e-5
    )


def test_the_cpp_examples_fine_tune_and_serve_an_archive(tmp_path):
    def export(name):
        dynamic = [{0: torch.export.Dim("batch")}]
        torch.export.save(
            torch.export.export(module, (x[:2].clone(),), dynamic_shapes=dynamic), tmp_path / name
        )

    def run(program, *flags):
        command = [EXAMPLES / program, *flags, "--inputs", "x.npy", "--workers", "2"]
        return subprocess.check_output(command, text=True, cwd=tmp_path)

    torch.manual_seed(0)
    module = nn.Sequential(
        nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 2)
    )
    x = torch.randn(256, 4)
    labels = (x[:, 0] > x[:, 1]).long()
    np.save(tmp_path / "x.npy", x.numpy())
    np.save(tmp_path / "labels.npy", labels.numpy())
    export("train.pt2")
    flags = ["--labels", "labels.npy", "--epochs", "20", "--rate", "0.02", "--save", "tuned"]
    assert "epoch 20/20" in run("fine_tune", "--model", "train.pt2", *flags)
    module.load_state_dict(import_or_skip("safetensors.torch").load_file(tmp_path / "tuned"))
    wanted = module.eval()(x)
    assert (wanted.argmax(1) == labels).float().mean() > 0.95
    export("serve.pt2")
    assert "rows/s" in run("serve_model", "--model", "serve.pt2", "--save", "answers.npy")
    assert_near(np.load(tmp_path / "answers.npy"), wanted, 1e-5)


@pytest.mark.parametrize("page", ["README.md", "docs/importing.md"])
def test_the_manuals_code_runs(page, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S)
    code = "\n".join(block for block in blocks if "torch" in block)
    assert "from_torch" in code
    subprocess.run([sys.executable, "-B", "-c", code], check=True, cwd=tmp_path)


def test_troupe_can_be_imported_before_torch():
    subprocess.run([sys.executable, "-B", "-c", "import troupe, torch"], check=True)
