"""Reads a JSONL file of chats into tokens, with labels for what the assistant says."""

import json
from pathlib import Path

import numpy as np
from chat_format import ChatFormat, Messages, refuse
from jinja2 import TemplateError
from numpy.typing import NDArray

ROLES = ("system", "user", "assistant")
Sample = list[NDArray[np.int32]]


def messages_in(line: bytes) -> Messages:
    chat = json.loads(line)
    messages = chat.get("messages") if isinstance(chat, dict) else None
    if not isinstance(messages, list):
        refuse('it has no list of "messages"')
    for number, message in enumerate(messages, 1):
        if not isinstance(message, dict) or message.get("role") not in ROLES:
            refuse(f'message {number} needs a "role" of {", ".join(ROLES)}')
        if not isinstance(message.get("content"), str):
            refuse(f'message {number} needs text as its "content"')
        message["content"].encode()
    return messages


def sample_of(messages: Messages, chat: ChatFormat, length: int) -> Sample:
    tokens = chat.ids_of(messages, asks=False)
    if len(tokens) > length:
        refuse(f"it has {len(tokens)} tokens, but --length is {length}")
    labels = np.full(len(tokens), -100, np.int32)
    for turn, message in enumerate(messages):
        if message["role"] != "assistant" or turn == 0:
            continue
        asked, answered = (
            chat.ids_of(messages[:turn]),
            chat.ids_of(messages[: turn + 1], asks=False),
        )
        if answered != tokens[: len(answered)]:
            refuse("the model's template rewrites earlier answers; give each chat only one")
        labels[len(asked) : len(answered)] = answered[len(asked) :]
    if (labels < 0).all():
        refuse("it has no answer of the assistant's to learn from")
    return [np.array(tokens, np.int32), labels]


def read_chats(path: Path, chat: ChatFormat, length: int) -> list[Sample]:
    samples = []
    with path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                if line.strip():
                    samples.append(sample_of(messages_in(line), chat, length))
            except (ValueError, RecursionError, TemplateError) as error:
                why = (
                    f"{error.msg} at column {error.colno}"
                    if isinstance(error, json.JSONDecodeError)
                    else error
                )
                refuse(f"{path}, line {number}: {why}")
    return samples or refuse(f"{path} has no chats")
