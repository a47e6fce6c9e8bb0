"""A chat model's folder, and the ids that it makes of messages."""

import json
import time
from pathlib import Path
from typing import NoReturn

from huggingface_hub import snapshot_download
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Messages = list[dict[str, str]]


def model_folder(given: Path | None) -> Path:
    return given or Path(snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"]))


def refuse(why: str) -> NoReturn:
    raise ValueError(why)


class ChatFormat:
    """Turns messages into ids, by the model's own template. It runs that in a sandbox."""

    def __init__(self, folder: Path) -> None:
        settings = json.loads((folder / "tokenizer_config.json").read_text("utf-8"))
        file = folder / "chat_template.jinja"
        text = file.read_text("utf-8") if file.exists() else settings.get("chat_template")
        if not isinstance(text, str):
            refuse(f"{folder} has no chat template; use a model that was tuned to chat")
        names = {"raise_exception": refuse, "strftime_now": time.strftime}
        for key, token in settings.items():
            if key.endswith("_token") and token:
                names[key] = token["content"] if isinstance(token, dict) else token
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        self.template = sandbox.from_string(text, names)
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()

    def ids_of(self, messages: Messages, *, asks: bool = True) -> list[int]:
        """If it `asks`, they end where the model's answer begins."""
        text = self.template.render(messages=messages, add_generation_prompt=asks)
        encoded = self.tokenizer.encode(
            text, add_special_tokens=False, padding=None, truncation=None
        )
        return list(encoded.ids)
