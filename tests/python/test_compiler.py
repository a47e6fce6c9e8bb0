"""The compiler, as Python sees it."""

import re

import numpy as np
import pytest
import troupe


def record_norm(runtime, results):
    x = runtime.worker(0).upload(np.linspace(-1, 1, 64 * 128, dtype=np.float32).reshape(64, 128))
    return troupe.record(lambda: results.append(troupe.layer_norm(x + x * x)))


def test_a_dump_shows_what_a_skipped_pass_would_have_done():
    results, dumps = [], []
    for skipped in ([], ["regions"]):
        with troupe.Runtime(workers=1, skipped_passes=skipped) as runtime:
            own = []
            program = record_norm(runtime, own)
            program.run()
            results.append(own[0].numpy())
            dumps.append(program.dump())
    assert "region{mul add layer_norm}" in dumps[0]
    assert "region" not in dumps[1]
    np.testing.assert_allclose(*results, atol=1e-4)


def test_an_unknown_pass_is_named_with_the_known_ones():
    with pytest.raises(troupe.Error, match=r'"fusion".*regions'):
        troupe.Runtime(skipped_passes=["fusion"])


def test_functions_and_trainers_dump_their_latest_program():
    with troupe.Runtime(workers=1) as runtime:
        x = runtime.worker(0).upload(np.ones((4, 3), np.float32))
        function = troupe.RecordedFunction(lambda given: [troupe.softmax(given[0])])
        trainer = troupe.DataParallel(
            runtime.world(), {"w": x * 2}, lambda w, batch: troupe.tanh(batch[0] * w["w"])
        )
        assert function.dump() == trainer.dump() == ""
        function([x])
        trainer.step([[x]], 0.1)
        assert "softmax(" in function.dump()
        assert "tanh_grad" in trainer.dump()


def test_a_batch_norm_stores_no_f32_copy_of_its_input(worker):
    x = worker.random((16384, 64), troupe.Normal(), troupe.bf16)
    gain, kept = worker.full(64, 1, troupe.bf16), []

    def loss(own):
        return (
            troupe.relu(troupe.batch_norm(own[0], None, None, own[1], own[1], training=True))
            @ x[:64]
        )

    program = troupe.record(lambda: kept.extend(troupe.value_and_grad(loss, [x, gain]).gradients))
    assert "region{" in program.dump()
    assert not re.search(r"%\d+ f32\[(1, 1, )?16384, 64\]", program.dump())
