"""What an export loses without a word. It goes into the archive, so that troupe can refuse it."""

import contextlib
import importlib
import json
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

# Their tests for a size of 1 only choose a faster way to the same result.
BRANCH_FOR_SPEED = ("torch.", "transformers.")


class ExportWatch:
    def __init__(self) -> None:
        self.with_own_backward: set[str] = set()
        self.conditions: list[Any] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        torch = importlib.import_module("torch")
        decide = torch.SymBool.__bool__

        def begin_function(context: object) -> None:
            function = vars(type(context))["_forward_cls"]
            if not function.__module__.startswith("torch."):
                self.with_own_backward.add(function.__name__)

        def branch(condition: object) -> bool:
            outcome = bool(decide(condition))
            if not sys._getframe(1).f_globals.get("__name__", "").startswith(BRANCH_FOR_SPEED):
                self.conditions.append((vars(condition)["node"], outcome))
            return outcome

        context_class = torch.autograd.function.BackwardCFunction
        with (
            mock.patch.object(context_class, "__init__", begin_function),
            mock.patch.object(torch.SymBool, "__bool__", branch),
        ):
            yield

    def extra_files(self) -> dict[str, str]:
        """An export takes each dynamic size to be 2 or more, and so has no guard against a 1."""
        not_one = {
            str(symbol)
            for node, outcome in self.conditions
            for symbol in node.expr.free_symbols
            if node.expr.subs(symbol, 1) == (not outcome)
        }
        notes = {"own_backward": sorted(self.with_own_backward), "not_one": sorted(not_one)}
        return {"troupe.json": json.dumps(notes)}
