"""The module keeps every name, argument and default that a release had.

A release freezes them with
    python test_releases.py > ../release/VERSION/python.pyi
"""

import ast
from pathlib import Path

import pytest
import troupe

STUB = Path(troupe.__file__).with_name("_core.pyi")
FROZEN = sorted(Path(__file__).parents[1].glob("release/*/python.pyi"))


def promises(node, prefix=""):
    for item in node.body:
        if isinstance(item, ast.ClassDef):
            yield prefix + item.name
            yield from promises(item, f"{prefix}{item.name}.")
        elif isinstance(item, ast.FunctionDef):
            name, given = prefix + item.name, item.args
            yield name
            ordered = given.posonlyargs + given.args
            yield from (f"{name}: {arg.arg} at {place}" for place, arg in enumerate(ordered))
            yield from (f"{name}: {arg.arg}" for arg in given.args + given.kwonlyargs)
            defaults = given.defaults + given.kw_defaults
            every = ordered + given.kwonlyargs
            for arg, default in zip(every[::-1], defaults[::-1], strict=False):
                if default:
                    yield f"{name}: {arg.arg} = {ast.unparse(default)}"
        elif isinstance(item, ast.Assign | ast.AnnAssign):
            yield prefix + (item.targets[0] if isinstance(item, ast.Assign) else item.target).id


def promises_in(path):
    return set(promises(ast.parse(path.read_text("utf-8"))))


@pytest.mark.parametrize("frozen", FROZEN, ids=lambda path: path.parent.name)
def test_nothing_has_been_taken_away(frozen):
    assert promises_in(frozen) and not promises_in(frozen) - promises_in(STUB)


class WithoutTypesAndText(ast.NodeTransformer):
    def visit_FunctionDef(self, node):
        for arg in ast.walk(node.args):
            arg.annotation = None
        node.body, node.returns, node.decorator_list = ast.parse("...").body, None, []
        return node

    def visit_Expr(self, node):
        return None

    visit_Import = visit_ImportFrom = visit_Expr


if __name__ == "__main__":
    text = ast.unparse(WithoutTypesAndText().visit(ast.parse(STUB.read_text("utf-8"))))
    print(" ...\n".join(part.rstrip() for part in text.replace("\n\n", "\n").split("...\n")))
