"""Static checks that the cache key covers every source file that compiled code depends on."""

import ast
import re
from collections import defaultdict
from functools import cache
from pathlib import Path

import haarcli
from haarcli.jit.code_cache import list_kernel_sources

PACKAGE_DIRECTORY = Path(haarcli.__file__).parent


@cache
def find_module_path(root, module):
    """Return the source file of a dotted `module` name, or None if it is not below `root`."""
    stem = root.parent.joinpath(*module.split("."))
    return next((path for path in (stem / "__init__.py", stem.with_suffix(".py")) if path.is_file()), None)


@cache
def parse_module(path):
    return ast.parse(path.read_text(encoding="utf-8"))


@cache
def read_imports(path):
    """Return the dotted name that each imported name refers to."""
    imports = {}
    for node in ast.walk(parse_module(path)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "relative imports are not traced"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imports |= {alias.asname or alias.name: prefix + alias.name for alias in node.names}
    return imports


@cache
def read_definitions(path):
    """Return the top-level statements, other than imports, that bind each name."""
    definitions = defaultdict(list)
    for statement in parse_module(path).body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            definitions[statement.name].append(statement)
            continue
        for node in ast.walk(statement):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                definitions[node.id].append(statement)
    return definitions


def trace_dependencies(root, kernel_paths):
    """Return the files that define or re-export a name that `kernel_paths` use, directly or transitively."""
    visited = set()

    def visit_dotted_name(dotted_name):
        module, _, name = dotted_name.rpartition(".")
        if path := find_module_path(root, dotted_name):
            visited.add((path, None))
        elif module and (path := find_module_path(root, module)):
            visit_name(path, name)

    def visit_name(path, name):
        if (path, name) in visited:
            return
        visited.add((path, name))
        if name in read_imports(path):
            visit_dotted_name(read_imports(path)[name])
        for statement in read_definitions(path)[name]:
            visit_references(path, statement)

    def visit_references(path, tree):
        imports = read_imports(path)
        for node in ast.walk(tree):
            if isinstance(node, ast.Name):
                visit_name(path, node.id)
            elif isinstance(node, ast.Attribute) and (parent := ast.unparse(node.value)) in imports:
                visit_dotted_name(f"{imports[parent]}.{node.attr}")

    for path in kernel_paths:
        visit_references(path, parse_module(path))
    return {path.relative_to(root).as_posix() for path, _ in visited}


def list_importers(*prefixes):
    return [
        path
        for path in PACKAGE_DIRECTORY.rglob("*.py")
        if any(dotted_name.startswith(prefixes) for dotted_name in read_imports(path).values())
    ]


def test_tracer_follows_reexports_and_derived_constants(tmp_path):
    sources = {
        "kernels": "from package.api import SIZE\nfrom package import flags\nTOTAL = SIZE + flags.BIT",
        "api/__init__": "lazy from package.sizes import SIZE\nfrom package.unused import OTHER",
        "sizes": "from package.base import UNIT\nfrom package.unused import OTHER\nSIZE, STEP = 2 * UNIT, 1",
        "flags": "from package.bits import BIT",
        "base": "UNIT = 1",
        "bits": "BIT = 1",
        "unused": "OTHER = 1",
    }
    root = tmp_path / "package"
    (root / "api").mkdir(parents=True)
    for name, source in sources.items():
        (root / f"{name}.py").write_text(source)
    expected = {f"{name}.py" for name in sources if name != "unused"}
    assert trace_dependencies(root, [root / "kernels.py"]) == expected


def test_cache_key_covers_all_kernel_dependencies():
    kernel_paths = [
        path
        for path in list_importers("numba", "haarcli.jit.compiler", "haarcli.jit.simd")
        if path != PACKAGE_DIRECTORY / "jit" / "calls.py"  # imports the compiler, but is not compiled
    ]
    dependencies = trace_dependencies(PACKAGE_DIRECTORY, kernel_paths)
    assert {"jit/__init__.py", "jit/target.py", "training/postopt/kernels.py"} <= dependencies
    assert dependencies - set(list_kernel_sources()) == set()


def test_kernel_names_refer_to_defined_functions():
    sources = "".join(path.read_text(encoding="utf-8") for path in PACKAGE_DIRECTORY.rglob("*.py"))
    names = re.findall(r'\bKernel\(\s*"([\w.]+)"', sources)
    assert names
    for name in names:
        module, _, function = name.rpartition(".")
        path = find_module_path(PACKAGE_DIRECTORY, f"haarcli.{module}")
        assert path and read_definitions(path)[function], name


def test_private_numba_imports_are_confined_to_one_module():
    assert list_importers("numba.core") == [PACKAGE_DIRECTORY / "jit" / "numba_internals.py"]
