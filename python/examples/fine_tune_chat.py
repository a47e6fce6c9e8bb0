"""Fine-tunes SmolLM2-135M-Instruct, or a model of yours, on the assistant's answers in chats.

Each line of the file is one chat: {"messages": [{"role": "user", "content": "..."}, ...]}.
It needs `pip install 'tokenizers>=1' huggingface_hub jinja2`.
"""

import argparse
import datetime
import math
import sys
import time
from collections.abc import Callable
from pathlib import Path

import troupe
from chat_format import ChatFormat, model_folder, refuse
from chat_samples import Sample, read_chats


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./run tune", description=__doc__)
    add = parser.add_argument
    add("chats", type=Path, help="a JSONL file")
    add(
        "output",
        type=Path,
        help="a new folder for the model. Adapters go into its subfolder `lora`",
    )
    add("--model", type=Path, help="a folder with a Llama, SmolLM2, Mistral, Qwen2 or Qwen3")
    add("--validation", type=Path, help="chats to report the loss of, before and after")
    add("--lora", type=int, metavar="RANK", help="train only adapters of this rank")
    add("--epochs", type=float, default=3)
    add("--length", type=int, default=1024, help="tokens in a row, into which chats are packed")
    add("--batch", type=int, default=8, help="rows per step, over all workers")
    add("--rate", type=float, help="the highest. By default 2e-5, or 2e-4 with --lora")
    add("--workers", type=int, default=0, help="in this process. By default, one for each GPU")
    add("--stages", type=int, default=1)
    add("--tensor-workers", type=int, default=1)
    add("--micro-batches", type=int)
    add("--shard-optimizer", action="store_true")
    add("--shard-weights", action="store_true")
    return parser.parse_args()


def make_trainer(
    runtime: troupe.Runtime, model: troupe.LanguageModel, flags: argparse.Namespace
) -> troupe.DataParallel:
    # The host multiplies only in f32.
    is_on_host = runtime.worker(0).backend == troupe.Backend.host
    return troupe.DataParallel(
        runtime.world(),
        model.parameters(troupe.Group(runtime.workers())),
        model.layers(),
        optimizer=troupe.AdamW(weight_decay=0),
        compute=troupe.f32 if is_on_host else troupe.bf16,
        clip_norm=1,
        groups=model.groups(),
        stages=flags.stages,
        tensor_workers=flags.tensor_workers,
        distribute=model.splits(flags.tensor_workers),
        micro_batches=flags.micro_batches,
        shard_optimizer=flags.shard_optimizer,
        shard_weights=flags.shard_weights,
    )


def packed(
    trainer: troupe.DataParallel, samples: list[Sample], flags: argparse.Namespace
) -> troupe.Loader:
    length = min(flags.length, sum(len(tokens) for tokens, _ in samples))
    return troupe.Loader(
        trainer.group,
        len(samples),
        samples.__getitem__,
        batch=flags.batch,
        length=length,
        pack=True,
    )


def train(
    trainer: troupe.DataParallel,
    samples: list[Sample],
    flags: argparse.Namespace,
    say: Callable[[str], None],
) -> None:
    loader = packed(trainer, samples, flags)
    steps = math.ceil(flags.epochs * math.ceil(loader.size / flags.batch))
    rate = troupe.RateSchedule(
        flags.rate or (2e-4 if flags.lora else 2e-5), steps, warmup=steps // 20
    )
    tokens_in_row = sum(len(tokens) for tokens, _ in samples) / loader.size
    start = time.monotonic()
    for step in range(1, steps + 1):
        trainer.step(loader.next(), rate(step - 1))
        # Reading the loss is the only wait, so it is not done at each step.
        if step % min(math.ceil(steps / 10), 100) == 0 or step == steps:
            loss, seconds = trainer.take_loss().get(), time.monotonic() - start
            speed = loader.position * tokens_in_row / seconds
            left = datetime.timedelta(seconds=round(seconds * (steps - step) / step))
            say(f"step {step}/{steps}  loss {loss:.4f}  {speed:.0f} tokens/s  {left} left")


def main() -> None:
    flags = parse_flags()
    if flags.output.exists() and any(flags.output.iterdir()):
        refuse(f"{flags.output} is not empty; name a new folder")
    if not flags.epochs > 0:
        refuse(f"--epochs is {flags.epochs}; use more than 0")
    folder = model_folder(flags.model)
    model = troupe.LanguageModel(folder)
    if flags.lora is not None:
        model = model.with_lora(rank=flags.lora, alpha=2 * flags.lora)
    chat = ChatFormat(folder)
    samples = read_chats(flags.chats, chat, flags.length)
    held_out = read_chats(flags.validation, chat, flags.length) if flags.validation else []
    flags.output.mkdir(parents=True, exist_ok=True)

    with troupe.Runtime(flags.workers) as runtime:

        def say(text: str) -> None:
            if runtime.process == 0:
                print(text, flush=True)

        def validate() -> None:
            if held_out:
                loss = trainer.evaluate(packed(trainer, held_out, flags)).get()["loss"]
                say(f"validation loss {loss:.4f}")

        say(runtime.describe())
        trainer = make_trainer(runtime, model, flags)
        validate()
        train(trainer, samples, flags, say)
        validate()
        weights = trainer.named_weights()
        if runtime.process == 0:
            model.save(flags.output, weights)
            if flags.lora:
                model.save_adapters(flags.output / "lora", weights)
        say(f"Try it with: ./run chat {flags.output}")


if __name__ == "__main__":
    try:
        main()
    except (troupe.Error, OSError, ValueError) as error:
        sys.exit(f"tune: {error}")
