"""LanguageModel beside `transformers`, in f32. scripts/test_with_torch.sh installs that."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import troupe
from beside_torch import import_or_skip

transformers, torch = import_or_skip("transformers"), import_or_skip("torch")

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
LINEAR = {"rope_type": "linear", "rope_theta": 100.0, "factor": 3.0}
KINDS = {
    "llama3": ("llama", {"rope_parameters": LLAMA3}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "rope_parameters": LINEAR}),
    "smollm2": (
        "llama",
        {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True},
    ),
    "mistral": ("mistral", {"sliding_window": 9, "head_dim": 16}),
    "qwen2": ("qwen2", {"num_key_value_heads": 1, "pad_token_id": 47}),
    "qwen3": ("qwen3", {"head_dim": 16, "tie_word_embeddings": True}),
}


@pytest.fixture(scope="module")
def four(backend):
    with troupe.Runtime(4, backend=backend) as runtime:
        yield runtime


@pytest.fixture(scope="module", params=KINDS)
def pair(request, tmp_path_factory):
    kind, settings = KINDS[request.param]
    sizes = {"vocab_size": 101, "hidden_size": 72, "intermediate_size": 100, "eos_token_id": None}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 6, "num_key_value_heads": 2}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes | settings)
    theirs = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for weight in theirs.parameters():
            weight += 0.2 * torch.randn_like(weight)
    folder = tmp_path_factory.mktemp(request.param)
    theirs.save_pretrained(folder, max_shard_size="100KB" if kind == "qwen2" else "1GB")
    return theirs, troupe.LanguageModel(folder)


def greedy(theirs, prompt, count, **options):
    given = torch.tensor([prompt])
    whole = theirs.generate(
        given, attention_mask=torch.ones_like(given), max_new_tokens=count, **options
    )
    return whole[0, len(prompt) :].tolist()


def test_greedy_tokens_are_equal_however_they_are_served(four, pair):
    theirs, ours = pair
    random = np.random.default_rng(0)
    start = random.integers(101, size=35).tolist()
    prompts = [start[:shared] + random.integers(101, size=3).tolist() for shared in range(0, 36, 7)]
    wanted = [greedy(theirs, prompt, 40) for prompt in prompts]
    for workers, step_tokens in ((1, 64), (1, 3), (2, 17), (4, 32)):
        group = troupe.Group(four.workers()[:workers])
        with troupe.GenerationServer(
            [group], ours, max_length=80, cache_tokens=80, step_tokens=step_tokens
        ) as server:
            for _ in range(2):
                assert server.submit(prompts[-1], max_tokens=40).get() == wanted[-1]
            assert server.stats().tokens.cache_hits == 32
            while server.stats().tokens.preemptions == 0:
                crowd = [server.submit(prompt, max_tokens=40) for prompt in prompts]
                assert [stream.get() for stream in crowd] == wanted


def test_the_penalty_and_the_log_probabilities_are_equal(four, pair):
    theirs, ours = pair
    prompt = list(range(20, 60))
    with troupe.GenerationServer([four.worker(0)], ours, max_length=80, step_tokens=16) as server:
        stream = server.submit(
            prompt, max_tokens=30, repetition_penalty=1.7, log_probabilities=True
        )
        assert stream.get() == greedy(theirs, prompt, 30, repetition_penalty=1.7)
    assert stream.get() != greedy(theirs, prompt, 30)
    logits = theirs(torch.tensor([prompt + stream.get()])).logits[0, len(prompt) - 1 : -1]
    wanted = logits.log_softmax(1)[range(30), stream.get()].detach()
    np.testing.assert_allclose(stream.log_probabilities(), wanted, atol=1e-4)


def test_a_step_on_a_grid_is_equal_and_saves_a_folder_that_they_load(four, pair, tmp_path):
    theirs, ours = pair
    tokens = np.random.default_rng(1).integers(101, size=(4, 12))
    tokens[:, 3] = 47
    labels = np.where(tokens % 4 == 0, -100, tokens)
    trainer = troupe.DataParallel(
        four.world(),
        ours.parameters(four.world()),
        ours.layers(),
        optimizer=troupe.Sgd(momentum=0),
        stages=2,
        tensor_workers=2,
        distribute=ours.splits(2),
    )
    batch = [four.worker(0).upload(each) for each in (tokens, labels)]
    trainer.step(troupe.shard(trainer.group, batch), rate=0.1)
    ours.save(tmp_path / "tuned", trainer.named_weights())

    loss = theirs(torch.tensor(tokens), labels=torch.tensor(labels)).loss
    assert trainer.take_loss().get() == pytest.approx(loss.item(), rel=1e-5)
    gradients = torch.autograd.grad(loss, list(theirs.parameters()))
    tuned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    for got, old, gradient in zip(tuned.parameters(), theirs.parameters(), gradients, strict=True):
        torch.testing.assert_close(got, old - 0.1 * gradient, atol=1e-5, rtol=0)


def test_saving_over_its_own_folder_leaves_only_the_new_weights(four, pair, tmp_path):
    pair[0].save_pretrained(tmp_path, max_shard_size="100KB")
    model, worker = troupe.LanguageModel(tmp_path), four.worker(0)
    name = "model.norm.weight"
    weights = model.weights(worker).all()
    model.save(tmp_path, weights | {name: weights[name] * 2})
    assert [file.name for file in tmp_path.glob("model*")] == ["model.safetensors"]
    for now in (model.weights(worker)[name], model.parameters(worker)[name]):
        np.testing.assert_array_equal(now.numpy(), 2 * weights[name].numpy())

    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.5}))
    with pytest.raises(troupe.Error, match="has changed"):
        model.weights(worker)
    (tmp_path / "config.json").write_text(json.dumps(config | {"is_causal": False}))
    with pytest.raises(troupe.Error, match="is_causal"):
        troupe.LanguageModel(tmp_path)


def test_a_saved_folder_keeps_nothing_of_another_tokenizer(four, pair, tmp_path):
    pair[0].save_pretrained(tmp_path / "from")
    (tmp_path / "from/tokenizer_config.json").write_text("{}")
    (tmp_path / "chat_template.jinja").write_text("another model's")
    model = troupe.LanguageModel(tmp_path / "from")
    model.save(tmp_path, model.weights(four.worker(0)))
    assert (tmp_path / "tokenizer_config.json").exists()
    assert not (tmp_path / "chat_template.jinja").exists()


def test_a_call_refuses_weights_that_look_like_its_own(four, pair):
    model, worker = pair[1], four.worker(0)
    weights, tokens = model.weights(worker).all(), worker.zeros((1, 2), troupe.i32)
    assert model(weights | {"reward.weight": worker.zeros(3)}, tokens).shape == (1, 2, 101)
    with pytest.raises(troupe.Error, match="no use for the weight model.layers.2"):
        model(weights | {"model.layers.2.input_layernorm.weight": worker.zeros(72)}, tokens)


def test_the_real_smollm2_gives_their_tokens(four):
    downloads = runpy.run_path(Path(__file__).parents[1] / "examples/downloads.py")
    names = ["model.safetensors", "config.json", "generation_config.json"]
    files = downloads["download_or_none"]("HuggingFaceTB/SmolLM2-135M-Instruct", names)
    if not files:
        pytest.skip("there is no network")
    folder, prompt = Path(files[0]).parent, [504, 3575, 282, 4649, 314]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert troupe.LanguageModel(folder).dtype == troupe.bf16
    ours, group = troupe.LanguageModel(folder, troupe.f32), troupe.Group(four.workers()[:2])
    with troupe.GenerationServer([group], ours, max_length=32, step_tokens=4) as server:
        assert server.submit(prompt, max_tokens=12).get() == greedy(theirs, prompt, 12)
