"""Rules, evaluation and adapters beside PyTorch's. scripts/test_with_torch.sh installs that."""

import numpy as np
import pytest
import troupe
from beside_torch import import_or_skip

torch, transformers, peft = map(import_or_skip, ["torch", "transformers", "peft"])


def rms_prop(given):
    gradient = given.gradient + given.weight_decay * given.weights
    squares = 0.99 * given.state[0] + 0.01 * gradient * gradient
    return given.weights - given.rate * gradient / (troupe.sqrt(squares) + 1e-8), [squares]


RULES = {
    "sgd": (troupe.Sgd(weight_decay=0.1), "SGD", {"momentum": 0.9, "weight_decay": 0.1}, 1e-5),
    "adamw": (troupe.AdamW(), "AdamW", {}, 1e-5),
    # Its products are in bf16.
    "muon": (troupe.Muon(), "Muon", {}, 1e-2),
    "plain muon": (
        troupe.Muon(nesterov=False, matches_adamw=True),
        "Muon",
        {"nesterov": False, "adjust_lr_fn": "match_rms_adamw"},
        1e-2,
    ),
    "own": (
        troupe.UpdateRule("RmsProp", ["squares"], rms_prop, weight_decay=0.1, is_elementwise=True),
        "RMSprop",
        {"weight_decay": 0.1},
        1e-5,
    ),
}


@pytest.mark.parametrize("kind", RULES)
def test_each_rule_follows_pytorchs_for_100_steps(runtime, worker, kind):
    rule, name, options, tolerance = RULES[kind]
    random = np.random.default_rng(0)
    start = {"tall": (24, 16), "wide": (8, 24), "bias": (8,)}
    start = {key: random.normal(0, 0.3, shape).astype(np.float32) for key, shape in start.items()}

    def losses(library, w, x, y):
        return ((library.tanh(x @ w["tall"].T) @ w["wide"].T + w["bias"] - y) ** 2).sum(1)

    trainer = troupe.DataParallel(
        runtime.world(),
        start,
        lambda w, shard: losses(troupe, w, *shard),
        optimizer=rule,
        groups=[troupe.ParameterGroup(["bias"], optimizer=troupe.AdamW(), rate_factor=2)],
        average_decay=0.9,
        shard_optimizer=True,
    )
    theirs = torch.nn.ParameterDict({key: torch.tensor(value) for key, value in start.items()})
    optimizers = [
        getattr(torch.optim, name)([theirs["tall"], theirs["wide"]], lr=0.01, **options),
        torch.optim.AdamW([theirs["bias"]], lr=0.02),
    ]
    schedules = [transformers.get_cosine_schedule_with_warmup(each, 10, 100) for each in optimizers]
    swa = torch.optim.swa_utils
    average = swa.AveragedModel(theirs, multi_avg_fn=swa.get_ema_multi_avg_fn(0.9))
    rate = troupe.RateSchedule(0.01, 100, warmup=10)
    for step in range(100):
        batch = [random.normal(size=(33, width)).astype(np.float32) for width in (16, 8)]
        trainer.step(troupe.shard(trainer.group, [worker.upload(x) for x in batch]), rate(step))
        theirs.zero_grad()
        losses(torch, theirs, *map(torch.tensor, batch)).mean().backward()
        for each in optimizers + schedules:
            each.step()
        average.update_parameters(theirs)
    for ours, wanted in [
        (trainer.named_weights(), theirs),
        (trainer.averaged_weights(), average.module),
    ]:
        for key, first in start.items():
            end = wanted[key].detach().numpy()
            assert np.linalg.norm(ours[key].numpy() - end) < tolerance * np.linalg.norm(end - first)


class Noisy(torch.nn.Module):
    def __init__(self, skips):
        super().__init__()
        nn = torch.nn
        self.layers = nn.Sequential(
            nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4), nn.Dropout2d(), nn.Dropout()
        )
        self.skips = skips

    def forward(self, x):
        y = self.layers(x)
        return (self.skips(y) if self.training else y).mean((2, 3))


def test_an_imported_model_is_evaluated_as_in_pytorchs_evaluation_mode(runtime, worker):
    x, labels = torch.randn(9, 2, 3, 3) + 2, torch.arange(9) % 4
    batch = troupe.shard(runtime.world(), [worker.upload(each.numpy()) for each in (x, labels)])

    def trained(module):
        model = troupe.from_torch(module.train(), (x,), dynamic_shapes=[{0: torch.export.Dim.AUTO}])

        def losses(w, shard):
            logits = model(w, shard[:1])[0]
            right = troupe.argmax(logits, -1) == shard[1]
            return troupe.Losses(
                troupe.cross_entropy(logits, shard[1]).loss, metrics={"right": right}
            )

        trainer = troupe.DataParallel(
            runtime.world(), model.parameters(), losses, buffers=model.buffers()
        )
        trainer.step(batch, 0.1)
        module.load_state_dict(model.state_dict(trainer))
        return trainer

    module = Noisy(lambda y: y * torch.empty_like(y[:, :1, :1, :1]).bernoulli_(0.6).div_(0.6))
    means = trained(module).evaluate(batch).get()
    logits = module.eval()(x).detach()
    loss = torch.nn.functional.cross_entropy(logits, labels).item()
    assert means["loss"] == pytest.approx(loss, 1e-5)
    assert means["right"] == pytest.approx((logits.argmax(1) == labels).double().mean().item())
    with pytest.raises(troupe.Error, match="evaluate cannot turn off"):
        trained(Noisy(lambda y: y * (torch.rand_like(y) < 0.6))).evaluate(batch)


def test_adapters_learn_from_packed_rows_what_pefts_do_from_padded_ones(runtime, tmp_path):
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        **sizes, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.2
    )
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "base")
    model = troupe.LanguageModel(tmp_path / "base").with_lora(rank=3, alpha=5)
    trainer = troupe.DataParallel(
        runtime.world(),
        model.parameters(runtime.world()),
        model.layers(),
        groups=model.groups(),
        stages=2,
    )

    def loaded(trains=False):
        model.save_adapters(tmp_path / "lora", trainer.named_weights())
        base = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "base")
        return peft.PeftModel.from_pretrained(base, tmp_path / "lora", is_trainable=trains)

    theirs = loaded(trains=True)
    optimizer = torch.optim.SGD(theirs.parameters(), lr=0.1, momentum=0.9)
    samples = [torch.randint(50, (length,)) for length in (9, 2, 5, 12, 3, 4)]
    loader = troupe.Loader(trainer.group, 6, lambda i: [samples[i].numpy()], length=12, pack=True)
    labels = torch.nn.utils.rnn.pad_sequence(samples, batch_first=True, padding_value=-100)
    tokens = labels.clamp(min=0)
    for _ in range(5):
        trainer.step(loader.next(), 0.1)
        optimizer.zero_grad()
        (loss := theirs(tokens, labels=labels).loss).backward()
        optimizer.step()
        assert trainer.take_loss().get() == pytest.approx(loss.item(), 1e-5)
    model.save(tmp_path / "merged", trainer.named_weights())
    for ours in loaded(), transformers.LlamaForCausalLM.from_pretrained(tmp_path / "merged"):
        torch.testing.assert_close(ours(tokens).logits, theirs(tokens).logits, atol=1e-4, rtol=0)
