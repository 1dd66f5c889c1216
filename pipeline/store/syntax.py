"""Hashes a Python file without its comments, docstrings and layout. The hash is the same under every Python."""

import ast
import hashlib
from collections.abc import Iterator
from typing import Any

TEMPLATE_SUFFIX = ".jinja"


class _StripDocstrings(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else node


def _dump(node: Any) -> str:
    """`ast.dump` and `ast.unparse` differ between Pythons. Empty fields are left out, since new Pythons add some."""
    if isinstance(node, list):
        return f"[{','.join(map(_dump, node))}]"
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.JoinedStr):  # Some Pythons put empty strings between the parts.
        return "f" + _dump([part for part in node.values if getattr(part, "value", None) != ""])
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = (f"{name}={_dump(value)}" for name, value in ast.iter_fields(node) if value not in (None, []))
    return f"{type(node).__name__}({','.join(fields)})"


def _imports(tree: ast.Module) -> Iterator[str]:
    """A relative import keeps its dots. `from a import b` may name the module `a.b`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = "." * node.level + (node.module or "")
            yield base
            yield from (f"{base}.{alias.name}" if node.module else base + alias.name for alias in node.names)


def analyse(source: bytes) -> dict[str, Any]:
    """The file's hash, its imports, the templates that it names, and whether it lacks the line `KEYED = False`."""
    tree = _StripDocstrings().visit(ast.parse(source))
    strings = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, str))
    return {
        "hash": hashlib.sha256(_dump(tree).encode()).hexdigest()[:16],
        "imports": sorted(set(_imports(tree))),
        "templates": [text for text in strings if text.endswith(TEMPLATE_SUFFIX)],
        "keyed": not any(isinstance(node, ast.Assign) and ast.unparse(node) == "KEYED = False" for node in tree.body),
    }
