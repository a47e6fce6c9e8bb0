"""Threads, exceptions, Ctrl-C, and the interpreter's exit."""

import operator
import threading
import time
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import troupe


def test_sixteen_threads_share_a_runtime(runtime, worker):
    shared = worker.zeros(8, troupe.i64)
    server = troupe.Server(
        runtime.workers(), [troupe.ServerInput()], [], lambda _, x: x[0] + 1, max_batch=8
    )
    called = threading.Semaphore(0)

    def work(number):
        own, other = runtime.worker(number % 2), runtime.worker(1 - number % 2)
        for step in range(60):
            x = own.upload(np.full(4, number + step, np.float32))
            troupe.add_(shared, 1)
            _, (gradient,) = troupe.value_and_grad(lambda t: t[0].to(other) ** 2, [x])
            pair = [gradient, x.to(other)]
            troupe.all_reduce(pair)
            troupe.when_ready(pair).then(lambda future: called.release())
            assert server.submit(pair[1].numpy()).get()[0].tolist() == 4 * [3 * (number + step) + 1]

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(work, range(16)))
    assert shared.numpy().tolist() == 8 * [16 * 60]
    assert all(called.acquire(timeout=60) for _ in range(16 * 60))


def explode(*_):
    raise KeyError("boom")


def test_an_exception_in_a_model_comes_out_as_itself(runtime, worker):
    x = worker.zeros((2, 1))
    trainer = troupe.DataParallel(worker, {"w": x}, explode)
    for action in [
        lambda: troupe.record(explode),
        lambda: troupe.value_and_grad(explode, [x]),
        lambda: troupe.value_and_grad(
            lambda t: troupe.with_gradient(lambda u: u[0] + 1, explode, t)[0], [x]
        ),
        lambda: troupe.recompute(explode),
        lambda: trainer.step([[x]], 0.1),
        lambda: troupe.Server([worker], [troupe.ServerInput()], [], explode),
        lambda: troupe.Loader(worker, 9, lambda i: explode() if i else np.zeros(1)).next(),
    ]:
        with pytest.raises(KeyError, match="boom") as caught:
            action()
        assert traceback.extract_tb(caught.value.__traceback__)[-1].name == "explode"
    assert (x + 1).numpy().tolist() == [[1], [1]]


def test_one_that_nobody_can_catch_keeps_its_traceback(backend):
    errors = []
    with troupe.Runtime(1, backend=backend, on_unobserved_error=errors.append) as runtime:
        x = runtime.worker(0).zeros(1)
        with pytest.raises(troupe.Error, match=r"(?s)in explode.*KeyError"):
            troupe.Pipeline([troupe.Stage(x.worker, explode)]).submit(x).get()
        x.download().then(explode)
    assert any("in explode" in str(error) and "KeyError" in str(error) for error in errors)


def test_closing_ends_the_work_and_reports_its_failures(backend):
    errors = []
    worker = (
        runtime := troupe.Runtime(1, backend=backend, on_unobserved_error=errors.append)
    ).worker(0)
    x = worker.full(3, 2)
    values = x.download()
    troupe.gather_rows(x, worker.upload([7]))
    runtime.close()
    runtime.close()
    assert values.get().tolist() == [2, 2, 2] and x.shape == (3,)
    for action in (x.numpy, runtime.workers, x.__dlpack__):
        with pytest.raises(troupe.Error) as caught:
            action()
        assert caught.value.code == troupe.ErrorCode.stopped
    del x, worker, values, runtime, caught, action
    assert [error.code for error in errors] == [troupe.ErrorCode.bad_index]


def test_closing_answers_the_queues_of_its_own_servers(backend, worker):
    def serve(place):
        return troupe.Server([place], [troupe.ServerInput()], [], lambda _, x: x[0] + 1, delay=60)

    other, row = serve(worker), np.ones(1, np.float32)
    with troupe.Runtime(1, backend=backend) as runtime:
        server = serve(runtime.worker(0))
        answer = server.submit(row)
    assert answer.get()[0] == 2
    assert other.submit(row, deadline=time.monotonic() + 30).get()[0] == 2


def test_habits_from_other_libraries_are_errors_and_not_wrong_answers(worker):
    x, array = worker.arange(3), np.arange(3)
    for action in [
        lambda: worker.zeros(4, 8),
        lambda: worker.full(2, 3, 4),
        lambda: worker.upload(array, 1),
        lambda: troupe.cast(x, 8),
        lambda: troupe.all_reduce([x], 0),
    ]:
        with pytest.raises(TypeError):
            action()
    for operation in (operator.eq, operator.ne, operator.lt, operator.add, operator.mul):
        for pair in [(x, array), (array, x), (x, [0, 1, 2])]:
            with pytest.raises(TypeError, match="upload"):
                operation(*pair)
    assert x not in (None, "x")
    with pytest.raises(troupe.Error, match="None"):
        troupe.Loader(worker, [None])
    server = troupe.Server([worker], [troupe.ServerInput()], [], lambda _, x: x)
    with pytest.raises(troupe.Error, match="bare number; use an array"):
        server.submit([101, 102])


def test_callbacks_are_released(worker):
    def callback(future):
        pass

    alive = weakref.ref(callback)
    worker.when_done().then(callback)
    del callback
    end = time.monotonic() + 60
    while alive() is not None and time.monotonic() < end:
        time.sleep(0.01)
    assert alive() is None


def test_a_wait_lets_other_threads_run_and_heeds_ctrl_c(run_script):
    done = run_script("""
        import os, signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        worker = troupe.Runtime(1, backend=backend).worker(0)
        server = troupe.Server([worker], [troupe.ServerInput()], [], lambda _, x: x, delay=3600)
        answer = server.submit(np.zeros(1, np.float32))
        for wait in (answer.get, lambda: answer.wait_for(3600)):
            try:
                threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
                wait()
            except KeyboardInterrupt:
                print("interrupted")
    """)
    assert (done.returncode, done.stdout) == (0, 2 * "interrupted\n"), done.stderr


@pytest.mark.parametrize("ending", ["", "raise SystemExit(3)"])
@pytest.mark.parametrize("exports", [False, True])
def test_python_exits_with_work_in_flight(run_script, ending, exports):
    done = run_script(f"""
        import threading, time
        worker = troupe.Runtime(2, backend=backend).worker(0)
        x = worker.zeros((200, 200))
        exported = {exports} and np.from_dlpack(worker.empty_pinned(4))
        server = troupe.Server([worker], [troupe.ServerInput()], [], lambda _, x: x, max_batch=2)
        patient = troupe.Server([worker], [troupe.ServerInput()], [], lambda _, x: x, delay=3600)
        row = np.zeros(1, np.float32)
        loader = troupe.Loader(worker, 999, lambda i: time.sleep(0.01) or np.zeros(1))

        def forever(action):
            while True:
                try:
                    action()
                except troupe.Error:
                    time.sleep(0.001)

        for action in [
            lambda: (x + 1).numpy(),
            lambda: server.submit(row).then(lambda _: None) or time.sleep(0.001),
            lambda: patient.submit(row).get(),
            lambda: troupe.value_and_grad(lambda t: time.sleep(0.001) or t[0], [x]),
            lambda: troupe.record(lambda: time.sleep(0.02)),
        ]:
            threading.Thread(target=forever, args=[action], daemon=True).start()
        time.sleep(0.1)
        for _ in range(200):
            x = x @ x
        x.download().then(lambda future: print("sum", future.get().sum()))
        {ending}
    """)
    assert (done.returncode, done.stdout) == (3 if ending else 0, "sum 0.0\n"), done.stderr
