"""What Python drops is freed, and programs end when they are told to."""

import gc
import os
import weakref

import numpy as np
import pytest
import troupe as t


def test_a_field_holds_only_itself(worker):
    logits, labels = worker.zeros((256, 4096)), worker.zeros(256, t.i64)
    before = worker.memory().in_use
    kept = [t.cross_entropy(logits, labels).loss, t.value_and_grad(lambda x: x[0], logits).value]
    worker.synchronize()
    assert kept and worker.memory().in_use - before < 1 << 20


@pytest.mark.parametrize(
    "make",
    [
        lambda a, f: t.DataParallel(a, {"w": a.zeros(1)}, f),
        lambda a, f: t.DataParallel(a, {"w": a.zeros(1)}, f, by_hand=True),
        lambda a, f: t.DataParallel(a, {"w": a.zeros(1)}, [t.DataParallel.Layer(["w"], f)]),
        lambda a, f: t.RecordedFunction(f),
        lambda a, f: t.Pipeline([t.Stage(a, f, f)]),
        lambda a, f: t.Loader(a, 10, f),
    ],
)
def test_an_object_whose_method_troupe_calls_is_collected(worker, make):
    class Owner:
        def method(self, *arguments):
            return np.ones(1)

    owner = Owner()
    owner.own = make(worker, owner.method)
    with pytest.raises(AttributeError):
        owner.own.rate = 0.1
    alive = weakref.ref(owner)
    del owner
    # A loader's thread may be in the method.
    assert any(gc.collect() >= 0 and alive() is None for _ in range(1000))


def test_a_runtime_ends_with_its_last_handle(backend):
    def threads():
        gc.collect()
        return len(os.listdir("/proc/self/task"))

    kept = t.Runtime(1, backend=backend).worker(0).full(1, 3)
    before = threads()
    for _ in range(5):
        t.Runtime(2, backend=backend).worker(0).zeros(1).numpy()
    assert threads() < before + 5 and (kept * 2).item() == 6


def test_a_loader_may_be_dropped_by_its_own_source(run_script):
    done = run_script("""
        import threading
        runtime = troupe.Runtime(1, backend=backend)
        made, dropped = threading.Event(), threading.Event()
        def source(i):
            if i == 1 and made.wait():
                loaders.clear()
                dropped.set()
            return np.ones(1)
        loaders = [troupe.Loader(runtime.world(), 9, source, shuffle=False)]
        made.set()
        dropped.wait()
    """)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    "wait",
    [
        "troupe.Loader(a, 10**6, lambda i: (time.sleep(0.5), np.ones(1))[1], batch=10**4).next()",
        "while True: trainer.step([a.zeros((1000, 1000))], 0)",
    ],
)
def test_ctrl_c_ends_a_training_loop(run_script, wait):
    done = run_script(f"""
        import os, signal, threading, time
        signal.signal(signal.SIGINT, signal.default_int_handler)
        a = troupe.Runtime(1, backend=backend).worker(0)
        trainer = troupe.DataParallel(a, {{"w": a.zeros((1000, 1000))}}, lambda w, s: s[0] @ w["w"])
        threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
        {wait}
    """)
    assert "KeyboardInterrupt" in done.stderr


def test_a_forked_child_ends_quietly_beside_a_server(run_script):
    done = run_script("""
        import os, sys, warnings
        warnings.simplefilter("ignore")
        with troupe.Runtime(1, backend=backend) as runtime:
            with troupe.Server(runtime.workers(), [troupe.ServerInput()], [], lambda w, x: -x[0]):
                if os.fork() == 0:
                    sys.exit(0)
                print(os.wait()[1])
    """)
    assert (done.stdout, done.stderr) == ("0\n", "")
