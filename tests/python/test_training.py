"""The obvious training program gives the right result, or an error that says what to change."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import troupe as t

PLAIN = t.Sgd(momentum=0)
X = np.random.default_rng(0).standard_normal((5, 3), np.float32)


def misses(w, shard):
    return t.sum((t.linear(shard[0], w["w"]) - 1) ** 2, axis=1)


def batch_of(trainer, *arrays):
    return t.shard(trainer.group, [trainer.group.workers()[0].upload(each) for each in arrays])


@pytest.fixture(params=[True, False], ids=["recorded", "op by op"])
def make(request, runtime, worker):
    def trainer(model=misses, parameters=None, group=None, **options):
        parameters = parameters or {"w": worker.zeros((2, 3))}
        group = group or runtime.world()
        return t.DataParallel(group, parameters, model, record=request.param, **options)

    return trainer


def test_ignored_labels_are_no_items(make):
    def model(w, shard):
        return t.cross_entropy(t.linear(shard[0], w["w"]), shard[1], ignore=-100).loss

    for pieces in (1, 2):
        trainer = make(model, micro_batches=pieces)
        trainer.step(batch_of(trainer, X, [1, -100, -100, -100, 0]), 0.1)
        assert trainer.take_loss().get() == pytest.approx(np.log(2))
    trainer = make(lambda w, shard: t.exp(model(w, shard)))
    with pytest.raises(t.Error, match="return Losses with a count"):
        trainer.step(batch_of(trainer, X, [0] * 5), 0.1)


def test_a_count_is_given_by_name(make):
    trainer = make(lambda w, s: t.Losses(t.sum(misses(w, s)), count=4 * len(s[0])))
    trainer.step(batch_of(trainer, X), 0.1)
    assert trainer.take_loss().get() == 0.5
    for model, cause in (
        (lambda w, s: t.mean(misses(w, s), 0, keep=True), "a loss for each item"),
        (lambda w, s: (misses(w, s), t.sum(s[0] > 0)), r"Losses\(losses, count="),
        (lambda w, s: t.Losses(misses(w, s), count=t.sum(w["w"])), "count"),
    ):
        trainer = make(model)
        with pytest.raises(t.Error, match=cause):
            trainer.step(batch_of(trainer, X), 0.1)


def test_no_gradient_is_lost_in_silence(make, worker):
    start = worker.zeros((2, 3))
    trainer = make(lambda w, s: misses(w, s) + t.sum(start), {"w": start}, worker)
    with pytest.raises(t.Error, match="started from"):
        trainer.step(batch_of(trainer, X), 0.1)
    with pytest.raises(t.Error, match="one tensor"):
        make(parameters={"w": start, "tied": start})
    optimizer = t.Optimizer({"w": start})
    with pytest.raises(t.Error, match=r'weights\["w"\]'):
        optimizer.backward(lambda w: w["w"] * optimizer.weight("w"))
    with ThreadPoolExecutor(1) as pool:
        for cut in (np.asarray, t.Tensor.numpy, lambda x: pool.submit(t.relu, x).result()):
            with pytest.raises(t.Error, match="stop_gradient"):
                t.value_and_grad(lambda x, cut=cut: (cut(x[0] * 2), x[0])[1], start)

    def looking(x):
        y = x[0] * 2
        assert y[0, 0].item() == float(t.sum(y)) == t.stop_gradient(
            y
        ).numpy().sum() and "0" in repr(y)
        return y

    assert (t.value_and_grad(looking, start).gradients[0].numpy() == 2).all()


def test_replicas_draw_masks_of_their_own_after_a_seed(make, runtime, worker):
    runtime.seed(42)
    trainer = make(
        lambda w, s: t.dropout(s[0] * w["w"], 0.5).y, {"w": worker.zeros(999)}, optimizer=PLAIN
    )
    trainer.step(batch_of(trainer, np.ones((2, 999), np.float32)), 999)
    assert 400 < np.isclose(trainer.weights()[0].numpy(), -1).sum() < 600


@pytest.mark.parametrize("options", [{}, {"compute": t.bf16, "shard_optimizer": True}])
def test_a_weight_is_set_everywhere_or_not_at_all(make, runtime, options):
    trainer = make(**options)
    assert trainer.named_weights()["w"].is_read_only
    with pytest.raises(t.Error, match="set_weight"):
        trainer.named_weights()["w"][...] = 5
    trainer.set_weight("w", runtime.worker(1).full((2, 3), 5))
    assert all((trainer.named_weights(i)["w"].numpy() == 5).all() for i in (0, 1))
    assert (trainer.state()["weights.w"] == 5).all()


def test_a_buffer_that_is_set_reaches_every_replica_and_is_saved(make, worker):
    trainer = make(
        lambda w, s: misses(w, s) * w["beta"], buffers={"beta": worker.full((), 1)}, optimizer=PLAIN
    )
    for _ in range(3):
        trainer.step(batch_of(trainer, X), 0.1)
    before = trainer.weights()[0].numpy()
    t.fill_(trainer.buffer("beta"), 0)
    trainer.step(batch_of(trainer, X), 0.1)
    assert (trainer.weights(1)[0].numpy() == before).all()
    t.fill_(trainer.buffer("beta"), 7)
    assert trainer.state()["buffers.beta"] == 7


@pytest.mark.parametrize("rows", [5, 1])
def test_buffers_get_the_mean_over_the_rows(make, worker, rows):
    def model(w, shard):
        t.axpby(0.5, w["mean"], 0.5, t.mean(shard[0], 0), out=w["mean"])
        t.add_(w["calls"], 1)
        return misses(w, shard)

    trainer = make(model, buffers={"mean": worker.zeros(3), "calls": worker.zeros((), t.i64)})
    for _ in range(3):
        trainer.step(batch_of(trainer, X[:rows]), 0.1)
    np.testing.assert_allclose(trainer.buffer("mean").numpy(), X[:rows].mean(0) * 7 / 8, rtol=1e-5)
    assert trainer.buffer("calls").item() == 3


def test_integers_that_disagree_are_an_error(make, worker):
    def model(w, shard):
        t.add_(w["rows"], len(shard[0]))
        return misses(w, shard)

    trainer = make(model, buffers={"rows": worker.zeros((), t.i64)})
    trainer.step(batch_of(trainer, X), 0.1)
    with pytest.raises(t.Error, match="different integers"):
        trainer.take_loss().get()
    assert trainer.clear_error().intact and trainer.buffer("rows").item() == 0


def test_a_step_that_would_spoil_the_state_is_skipped(make, worker):
    for model in (
        lambda w, s: (t.fill_(w["var"], float("nan")), misses(w, s))[1],
        lambda w, s: misses(w, s) * 2e19,
    ):
        trainer = make(model, buffers={"var": worker.zeros(())}, optimizer=t.AdamW())
        trainer.step(batch_of(trainer, X), 0.1)
        assert trainer.stats().get().skipped_steps == 1
        assert all(np.isfinite(v).all() for name, v in trainer.state().items() if "." in name)


def test_a_weight_counts_only_the_steps_that_use_it(make, worker, tmp_path):
    uses_b = False

    def start(**options):
        return make(
            lambda w, s: s[0] * (w["a"] + w["b"] if uses_b else w["a"]),
            {"a": worker.zeros(()), "b": worker.full((), 1)},
            optimizer=t.AdamW(weight_decay=0 if uses_b else 0.1),
            **options,
        )

    def train(trainer, steps):
        for _ in range(steps):
            trainer.step(batch_of(trainer, np.ones(2, np.float32)), 0.01)
        return trainer.named_weights()["b"].item()

    for frozen in (False, True):
        uses_b = frozen
        first = start(groups=[t.ParameterGroup(["b"], frozen=frozen)])
        assert train(first, 200) == 1
        t.save_checkpoint(tmp_path / "run", first)
        uses_b = True
        second = start()
        t.load_checkpoint(tmp_path / "run", second)
        assert train(second, 20) == pytest.approx(0.8, abs=1e-4)
        assert (second.state()["steps.a"], second.state()["steps.b"]) == (220, 20)


def test_a_loop_that_reads_nothing_hears_of_its_failures(make):
    trainer = make(lambda w, s: t.cross_entropy(t.linear(s[0], w["w"]), s[1]).loss)
    with pytest.raises(t.Error, match="index 7"):
        for step in range(200):
            trainer.step(batch_of(trainer, X, [0, 0, 0, 0, 7 if step == 3 else 1]), 0.1)
    assert trainer.clear_error().intact and trainer.stats().get().steps == 3
    with pytest.raises(t.Error, match="the last 100 steps"):
        for _ in range(101):
            trainer.step(batch_of(trainer, X * np.nan, [0] * 5), 0.1)


def test_a_short_run_warns_of_skipped_steps(run_script):
    done = run_script("""
        a = troupe.Runtime(1, backend=backend).worker(0)
        trainer = troupe.DataParallel(a, {"w": a.zeros(2)}, lambda w, s: troupe.sqrt(w["w"]))
        trainer.step([a.zeros(2)], 0.1)
    """)
    assert "skipped 1 step" in done.stderr


def test_a_checkpoint_is_whole_or_refused_and_says_what_differs(make, worker, tmp_path, capfd):
    path, optimizer = tmp_path / "run", t.Optimizer({"w": worker.zeros((2, 3))})
    optimizer.backward(lambda w: w["w"] * 2)
    with pytest.raises(t.Error, match="take the step first"):
        t.save_checkpoint(path, optimizer)
    trainer = make()
    t.save_checkpoint(path, trainer, t.Loader(trainer.group, X))
    t.load_checkpoint(path, make(compute=t.bf16))
    said = capfd.readouterr().err
    assert "bf16" in said and "no loader" in said


def test_a_generator_of_the_users_is_resumed(make):
    def start():
        own = t.Generator(7)
        return make(lambda w, s: misses(w, [t.dropout(s[0], 0.5, own).y]))

    def train(trainer):
        for _ in range(3):
            trainer.step(batch_of(trainer, X), 0.05)
        return trainer.weights()[0].numpy()

    first, second = start(), start()
    train(first)
    state = first.state()
    wanted = train(first)
    second.restore(state)
    assert (train(second) == wanted).all()


def test_a_tensor_cannot_bypass_the_stages(make, worker):
    kept = {}

    def first(w, inputs):
        kept["extra"] = kept["keep"](inputs[0] * w["w"])
        return [inputs[0] * w["w"]]

    def last(w, inputs):
        return inputs[0] + kept["extra"].to(inputs[0].worker)

    layers = [t.DataParallel.Layer(["w"], first), t.DataParallel.Layer([], last)]
    trainer = make(layers, {"w": worker.zeros(3)}, stages=2, optimizer=PLAIN)
    kept["keep"] = t.tanh
    with pytest.raises(t.Error, match="earlier stage"):
        trainer.step(batch_of(trainer, X), 0.1)
    kept["keep"] = t.stop_gradient
    trainer.step(batch_of(trainer, X), 3)
    np.testing.assert_allclose(trainer.weights()[0].numpy(), -X.mean(0), rtol=1e-5)


def test_reading_a_gradient_changes_nothing_and_writing_one_counts(worker):
    optimizer = t.Optimizer({n: worker.full(1, 1) for n in "uv"}, optimizer=t.AdamW())
    for _ in range(3):
        optimizer.backward(lambda w: w["u"] * 2)
        assert optimizer.gradient("v").item() == 0
        optimizer.step(0.5)
    assert optimizer.weight("v").item() == 1
    t.fill_(optimizer.gradient("v"), 1)
    optimizer.backward(lambda w: w["u"] * 2)
    optimizer.step(0.5)
    assert optimizer.weight("v").item() == pytest.approx(0.495)


def test_a_frozen_group_has_only_the_exceptions_that_lie_within_it(worker):
    parameters = {name: worker.zeros(1) for name in ("a.weight", "a.bias", "b.bias")}
    biases = t.ParameterGroup(["*bias"], weight_decay=0)
    with pytest.raises(t.Error, match="a.bias is in a frozen group"):
        t.Optimizer(parameters, groups=[biases, t.ParameterGroup(["a.*"], frozen=True)])
    state = t.Optimizer(parameters, groups=[biases, t.ParameterGroup(["*"], frozen=True)]).state()
    assert "velocity.a.bias" in state and "velocity.a.weight" not in state


def test_losses_of_no_items_are_no_step(make):
    trainer = make(lambda w, s: t.Losses(misses(w, s), count=0))
    trainer.step(batch_of(trainer, X), 0.1)
    assert trainer.stats().get().skipped_steps == 1


def test_a_source_cannot_end_the_loop_in_silence(worker):
    def source(sample):
        return next(iter([np.ones(1)] * (sample == 0)))

    with pytest.raises(RuntimeError, match="StopIteration"):
        list(t.Loader(worker, 4, source))
    assert len(t.Loader(worker, X, batch=2).next(timeout=60)[0][0]) == 2


def test_a_schedule_a_rule_and_metrics_can_be_written_in_python(runtime, worker):
    kind = t.PassKind
    passes = [t.StagePass(each, i) for each in (kind.forward, kind.backward) for i in (1, 0)]
    assert t.draw_schedule([passes] * 2).idle_share == pytest.approx(1 / 3)
    with pytest.raises(t.Error, match="backward pass of micro-batch 0 on stage 1 is missing"):
        t.draw_schedule([passes, passes[:-1]])

    def assigns(given):
        given.state[0] = given.gradient

    with pytest.raises(TypeError, match="item assignment"):
        t.Optimizer({"a": worker.zeros(1)}, optimizer=t.UpdateRule("Lost", ["sum"], assigns))

    class Owner:
        def update(self, given):
            return given.weights - given.rate * t.sign(given.gradient)

    def last(w, inputs):
        y = inputs[0] + w["b"]
        large = t.Metric(t.where(y > 1, y, 0), count=(y > 1).sum())
        return t.Losses(y, metrics={"mode": y * 0 + t.is_evaluating(), "large": large})

    owner, layer = Owner(), t.DataParallel.Layer
    owner.trainer = trainer = t.DataParallel(
        runtime.world(),
        {"a": worker.zeros(()), "b": worker.zeros(())},
        [layer(["a"], lambda w, inputs: inputs[0] - 3 * w["a"]), layer(["b"], last)],
        groups=[t.ParameterGroup(["*"], optimizer=t.UpdateRule("Sign", [], owner.update))],
        stages=2,
        schedule=[passes] * 2,
    )
    batch = [[worker.upload(np.array([1, 2, 6], np.float32))]]
    gc.collect()
    trainer.step(batch, 0.5)
    assert trainer.take_metrics().get() == {"mode": 0, "large": 4}
    assert trainer.evaluate(batch).get() == {"loss": 1, "mode": 1, "large": 4}
    assert "% idle" in str(trainer.draw_schedule(batch))
    gone = weakref.ref(owner)
    del owner, trainer
    gc.collect()
    assert gone() is None
