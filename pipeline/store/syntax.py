"""Hashes what a Python file computes, alike under every Python. It needs only the standard library.

The hash leaves out comments, docstrings and layout. A user's file is otherwise hashed whole. In snakelm's own files it
also leaves out what cannot reach a result: calls to a logger, code under `if __name__ == "__main__"`, the messages of
errors, a stage's declaration, and the fields and checks of settings. Those two act through the values in the key.
"""

import ast
import hashlib
from collections.abc import Iterator
from typing import Any

LOGGERS = ("log", "logger", "logging")
LEVELS = ("debug", "info", "warning", "error", "exception", "critical")
INERT_CONDITIONS = ("TYPE_CHECKING", "__name__ == '__main__'")
TEMPLATE_SUFFIX = ".jinja"


def _is_get_logger(node: ast.expr) -> bool:
    return isinstance(node, ast.Call) and ast.unparse(node.func) == "logging.getLogger"


def _is_logging(node: ast.expr) -> bool:
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in LEVELS):
        return False
    return ast.unparse(node.func.value) in LOGGERS or _is_get_logger(node.func.value)


def _assigns(node: ast.AST) -> bool:
    return any(isinstance(inner, ast.NamedExpr) for inner in ast.walk(node))


def _assigned_name(node: ast.stmt) -> str | None:
    if isinstance(node, ast.Assign) and len(node.targets) == 1 and isinstance(node.targets[0], ast.Name):
        return node.targets[0].id
    return None


class _StripDocstrings(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else node


def _only_declares(node: ast.stmt) -> bool:
    """In a settings class: a field, or a method that checks the fields."""
    if isinstance(node, ast.AnnAssign):
        return "ClassVar" not in ast.unparse(node.annotation)
    if not isinstance(node, ast.FunctionDef):
        return False
    checks = ("field_validator(", "model_validator(mode='after')")
    return node.name == "unused" or any(ast.unparse(one).startswith(checks) for one in node.decorator_list)


class _StripOurs(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if _is_logging(node.value) and not _assigns(node) else node

    def visit_Pass(self, node: ast.Pass) -> None:
        return None

    def visit_If(self, node: ast.If) -> ast.AST | None:
        if ast.unparse(node.test) in INERT_CONDITIONS:
            node.body = []
        self.generic_visit(node)
        return node if node.body or node.orelse or _assigns(node.test) else None

    def visit_Raise(self, node: ast.Raise) -> ast.AST:
        return ast.Raise(node.exc.func) if isinstance(node.exc, ast.Call) else node

    def visit_Assign(self, node: ast.Assign) -> ast.AST | None:
        if _assigned_name(node) == "STAGE" and isinstance(node.value, ast.Call):
            return ast.Expr(next((word.value for word in node.value.keywords if word.arg == "run"), node.value))
        return None if _is_get_logger(node.value) else node

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST | None:
        self.generic_visit(node)
        if not any(ast.unparse(base).endswith("Settings") for base in node.bases):
            return node
        node.body = [statement for statement in node.body if not _only_declares(statement)]
        return node if node.body else None


def _used_names(tree: ast.Module) -> set[str]:
    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    for statement in tree.body:
        if _assigned_name(statement) == "__all__":
            names |= {str(node.value) for node in ast.walk(statement) if isinstance(node, ast.Constant)}
    return names


class _DropOrphans(ast.NodeTransformer):
    """Removes the imports and the private definitions that only stripped code used."""

    def __init__(self, orphans: set[str]) -> None:
        self._orphans = orphans

    def visit_Module(self, node: ast.Module) -> ast.AST:
        private = {name for name in self._orphans if name.startswith("_") or name == "plan"}
        node.body = [one for one in node.body if (getattr(one, "name", None) or _assigned_name(one)) not in private]
        return self.generic_visit(node)

    def visit_Import(self, node: ast.Import | ast.ImportFrom) -> ast.AST | None:
        node.names = [alias for alias in node.names if (alias.asname or alias.name) not in self._orphans]
        return node if node.names else None

    visit_ImportFrom = visit_Import


def _prune(tree: ast.Module) -> None:
    used_at_first = _used_names(tree)
    _StripOurs().visit(tree)
    orphans: set[str] = set()
    while orphans != (orphans := used_at_first - _used_names(tree)):
        _DropOrphans(orphans).visit(tree)


def _spelled(node: Any) -> str:
    """`ast.dump` and `ast.unparse` differ between Pythons. Empty fields are where new ones add theirs."""
    if isinstance(node, list):
        return f"[{','.join(map(_spelled, node))}]"
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.JoinedStr):  # Some Pythons put empty strings between the parts.
        return "f" + _spelled([part for part in node.values if getattr(part, "value", None) != ""])
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = (f"{name}={_spelled(value)}" for name, value in ast.iter_fields(node) if value not in (None, []))
    return f"{type(node).__name__}({','.join(fields)})"


def _imports(tree: ast.Module) -> Iterator[str]:
    """A relative one keeps its dots. `from a import b` may name the module `a.b`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = "." * node.level + (node.module or "")
            yield base
            yield from (f"{base}.{alias.name}" if node.module else base + alias.name for alias in node.names)


def analyse(source: bytes, *, ours: bool) -> dict[str, Any]:
    """The hash; the imports of the hashed code and of all code; the templates that it names; and its `KEYED`."""
    tree = ast.parse(source)
    keyed = not any(ast.unparse(one) == "KEYED = False" for one in tree.body if _assigned_name(one) == "KEYED")
    all_imports = sorted(set(_imports(tree)))
    _StripDocstrings().visit(tree)
    if ours:
        _prune(tree)
    strings = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, str))
    return {
        "hash": hashlib.sha256(_spelled(tree).encode()).hexdigest()[:16],
        "imports": sorted(set(_imports(tree))),
        "all_imports": all_imports,
        "templates": [text for text in strings if text.endswith(TEMPLATE_SUFFIX)],
        "keyed": keyed,
    }
