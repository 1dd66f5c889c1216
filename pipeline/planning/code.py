"""Hashes the code that a stage runs: syntax trees, so comments, docstrings and layout don't count."""

import ast
import hashlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipeline.errors import UserError
from pipeline.store.atomic import read_note, write_json

ROOT = Path(__file__).resolve().parents[2]
TEMPLATES = (".jinja",)


def _path(module: str) -> Path | None:
    base = ROOT.joinpath(*module.split("."))
    return next((path for path in (base / "__init__.py", base.with_suffix(".py")) if path.is_file()), None)


class _DropDocstrings(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if isinstance(node.value, ast.Constant) else node


def _analyse(source: bytes, module: str, path: Path) -> dict[str, Any]:
    try:
        tree = _DropDocstrings().visit(ast.parse(source))
    except SyntaxError as error:
        raise UserError(f"{path}:{error.lineno}: {error.msg}") from None
    package = module if path.name == "__init__.py" else module.rpartition(".")[0]
    imports, templates = [package, package.rpartition(".")[0]], []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            parent = package.rsplit(".", node.level - 1)[0] if node.level else ""
            base = ".".join(part for part in (parent, node.module) if part)
            imports += [base, *(f"{base}.{alias.name}" for alias in node.names)]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value.endswith(TEMPLATES):
            templates.append(node.value)
    ours = sorted({name for name in imports if name.partition(".")[0] == "pipeline"})
    return {
        "hash": hashlib.sha256(ast.unparse(tree).encode()).hexdigest()[:16],
        "imports": ours,
        "templates": templates,
    }


class CodeIndex:
    """Follows imports at any depth, those inside functions too. A template counts for the module that names it."""

    def __init__(self, store: Path) -> None:
        self._cache_file = store / "code.json"
        self._cache = read_note(self._cache_file)
        self._changed = False
        self._modules: dict[str, tuple[dict[str, str], list[str]]] = {}

    def _module(self, module: str) -> tuple[dict[str, str], list[str]]:
        """Its hashes by file name, and the modules that it imports."""
        path = _path(module)
        if path is None or (module + ".").startswith("pipeline.config."):
            return {}, []
        source = path.read_bytes()
        digest = hashlib.sha256(source).hexdigest()
        if self._cache.get(module, {}).get("source") != digest:
            self._cache[module] = {"source": digest, **_analyse(source, module, path)}
            self._changed = True
        facts = self._cache[module]
        hashes = {path.relative_to(ROOT).as_posix(): facts["hash"]}
        for template in (path.parent / name for name in facts["templates"]):
            if template.is_file():
                text = template.read_text(encoding="utf-8")
                hashes[template.relative_to(ROOT).as_posix()] = hashlib.sha256(text.encode()).hexdigest()[:16]
        return hashes, facts["imports"]

    def hashes(self, modules: Iterable[str]) -> dict[str, str]:
        found: dict[str, str] = {}
        pending, seen = list(modules), set()
        while pending:
            module = pending.pop()
            if module not in seen:
                seen.add(module)
                if module not in self._modules:
                    self._modules[module] = self._module(module)
                found |= self._modules[module][0]
                pending += self._modules[module][1]
        return dict(sorted(found.items()))

    def save(self) -> None:
        if self._changed:
            with suppress(OSError):
                write_json(self._cache_file, self._cache)
