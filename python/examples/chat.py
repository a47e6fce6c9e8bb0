"""Chats in the terminal, with SmolLM2-135M-Instruct or a folder of yours. Ctrl-D ends it.

It needs `pip install 'tokenizers>=1' huggingface_hub jinja2`.
"""

import argparse
import sys
from pathlib import Path

import troupe
from chat_format import ChatFormat, Messages, model_folder

LONGEST = 4096


def answer(stream: troupe.TokenStream, chat: ChatFormat) -> str:
    """Prints it as it comes. Ctrl-C cuts it short."""
    decoder, text = chat.tokenizer.decode_stream(skip_special_tokens=True), ""
    try:
        for token in stream:
            piece = decoder.step(token) or ""
            print(piece, end="", flush=True)
            text += piece
    except KeyboardInterrupt:
        stream.cancel()
    print()
    return text


def converse(server: troupe.GenerationServer, chat: ChatFormat, flags: argparse.Namespace) -> None:
    messages: Messages = []
    while True:
        asked = [*messages, {"role": "user", "content": input("> " if sys.stdin.isatty() else "")}]
        # The earliest turns make way for the answer.
        while len(asked) > 1 and len(chat.ids_of(asked)) > server.max_length * 3 // 4:
            del asked[:2]
        try:
            stream = server.submit(
                chat.ids_of(asked),
                max_tokens=flags.max_tokens,
                temperature=flags.temperature,
                seed=flags.seed,
            )
        except troupe.Error as error:
            print(error, file=sys.stderr)
            continue
        messages = [*asked, {"role": "assistant", "content": answer(stream, chat)}]


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run chat", description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="a Llama, SmolLM2, Qwen2 or Qwen3")
    parser.add_argument("--workers", type=int, default=1, help="to split the model over")
    parser.add_argument("--max-tokens", type=int, default=512, help="for each answer")
    parser.add_argument("--temperature", type=float, help="by default, the model's own")
    parser.add_argument("--seed", type=int)
    flags = parser.parse_args()
    folder = model_folder(flags.folder)
    with troupe.Runtime(flags.workers) as runtime:
        # The host multiplies only in f32.
        is_on_host = runtime.worker(0).backend == troupe.Backend.host
        model = troupe.LanguageModel(folder, troupe.f32 if is_on_host else None)
        chat, length = ChatFormat(folder), min(model.max_length, LONGEST)
        with troupe.GenerationServer(
            [runtime.world()], model, max_length=length, cache_tokens=length, max_batch=1
        ) as server:
            converse(server, chat, flags)


if __name__ == "__main__":
    try:
        main()
    except (EOFError, KeyboardInterrupt):
        pass
    except (troupe.Error, OSError, ValueError) as error:
        sys.exit(f"chat: {error}")
