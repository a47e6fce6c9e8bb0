"""Every test runs on the host back end, and on a GPU if there is one."""

import subprocess
import sys
import textwrap

import hypothesis
import pytest
import troupe

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", params=["host", "cuda"])
def backend(request):
    if request.param == "cuda" and troupe.gpu_count() == 0:
        pytest.skip("there is no GPU")
    return troupe.Backend[request.param]


@pytest.fixture(scope="module")
def runtime(backend):
    unobserved = []
    with troupe.Runtime(2, backend=backend, on_unobserved_error=unobserved.append) as runtime:
        yield runtime
    assert not unobserved


@pytest.fixture(scope="module")
def worker(runtime):
    return runtime.worker(0)


@pytest.fixture
def run_script(backend):
    """In an interpreter of its own, which has `np`, `troupe` and `backend`."""

    def run(text, before=""):
        start = f"{before}\nimport numpy as np, troupe\nbackend = troupe.Backend.{backend.name}\n"
        command = [sys.executable, "-c", start + textwrap.dedent(text)]
        return subprocess.run(command, capture_output=True, text=True, timeout=120)

    return run
