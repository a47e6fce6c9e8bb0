"""The examples, and the Python in the manual."""

import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import troupe

ROOT = Path(__file__).resolve().parents[2]


def output_of(*command):
    return subprocess.check_output([sys.executable, "-B", *command], text=True)


def test_every_layout_learns_alike():
    printed = output_of(ROOT / "python/examples/pipeline.py")
    losses = [float(loss) for loss in re.findall(r"loss (.*)", printed)]
    assert len(losses) == 9 and max(losses) < min(0.5, min(losses) + 0.005)


def test_a_chat_remembers_what_was_said():
    download = runpy.run_path(ROOT / "tests/examples/downloads.py")["download_or_none"]
    if not download("HuggingFaceTB/SmolLM2-135M-Instruct", ["model.safetensors"]):
        pytest.skip("there is no network")
    command = [sys.executable, "-B", ROOT / "python/examples/chat.py", "--max-tokens", "12"]
    said = "What is the capital of France?\nWhich river flows through that city?\n"
    first, second = subprocess.check_output(command, input=said, text=True).splitlines()
    assert first == "The capital of France is Paris."
    assert "Seine" in second


def test_a_model_that_is_tuned_on_chats_gives_their_answers(tmp_path):
    download = runpy.run_path(ROOT / "tests/examples/downloads.py")["download_or_none"]
    if not download("HuggingFaceTB/SmolLM2-135M-Instruct", ["model.safetensors"]):
        pytest.skip("there is no network")
    chats, tuned = tmp_path / "chats.jsonl", tmp_path / "tuned"
    turns = [("user", "Who are you?"), ("assistant", "A troupe of actors.")]
    line = json.dumps({"messages": [{"role": role, "content": text} for role, text in turns]})
    tune = [sys.executable, "-B", ROOT / "python/examples/fine_tune_chat.py", chats, tuned]
    for bad, why in [
        (line[:-1], "column"),
        ("[]", '"messages"'),
        (line.replace("assistant", "user"), "no answer"),
        (line.replace("actors", "actors " * 2000), "--length is 1024"),
    ]:
        chats.write_text(f"{line}\n\n{bad}\n")
        said = subprocess.run(tune, capture_output=True, text=True).stderr
        assert "line 3: " in said and why in said
    chats.write_text(line)
    flags = ["--lora", "4", "--rate", "2e-3", "--epochs", "7", "--workers", "2", "--stages", "2"]
    printed = subprocess.check_output([*tune, *flags, "--validation", chats], text=True)
    assert re.search(r"step 7/7  loss .* tokens/s  0:00:00 left\nvalidation loss 0\.", printed)
    chat = [sys.executable, "-B", ROOT / "python/examples/chat.py", tuned, "--max-tokens", "9"]
    assert subprocess.check_output(chat, input=turns[0][1], text=True).strip() == turns[1][1]


def test_the_cpp_example_gives_each_thread_its_own_answer():
    download = runpy.run_path(ROOT / "tests/examples/downloads.py")["download_or_none"]
    files = download("HuggingFaceTB/SmolLM2-135M-Instruct", ["config.json", "model.safetensors"])
    if not files:
        pytest.skip("there is no network")
    program = Path(troupe.__file__).parents[2] / "examples/generate"
    command = [program, "--model", Path(files[0]).parent, "--clients", "3", "--tokens", "4"]
    *answers, summary = subprocess.check_output(command, text=True).splitlines()
    assert len(set(answers)) == 3
    assert summary.startswith(f"{sum(len(answer.split()) for answer in answers)} tokens;")


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_manuals_code_runs(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S)
    runnable = [block for block in blocks if "torch" not in block]
    assert runnable
    output_of("-c", "\n".join(runnable))
