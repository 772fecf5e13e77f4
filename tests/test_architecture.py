"""The dependency rules of the package, checked on its syntax trees.

Module names are relative to `haarcli`. Lazy and nested imports count like any other.
"""

import ast
from collections import defaultdict
from fnmatch import fnmatch
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path
from typing import NamedTuple

import pytest

import haarcli

ROOT = Path(haarcli.__file__).parent
LAYERS = [
    {"errors"},
    {"formatting", "ranges", "signals"},
    {"parallel"},
    {"filesystem", "progress"},
    {"jit"},
    {"pipeline"},
    {"geometry"},
    {"model"},
    {"rotation", "media", "scan"},
    {"detection", "features"},
    {"opencv_compat", "datasets"},
    {"evaluation", "samples", "inspection", "batch", "exporting"},
    {"training"},
    {"labelling"},
    {"cli"},
    {"__main__"},
]
LAYER_INDICES = {package: index for index, layer in enumerate(LAYERS) for package in layer}
# Subpackages whose `__all__` is an interface, like that of a top-level package.
PUBLIC_SUBPACKAGES = {"model.io", "training.postopt"}
# Modules that other packages import directly, because kernels need their constants and inline functions.
PUBLIC_MODULES = {
    "geometry.formulas",
    "geometry.kernels.grouping",
    "geometry.kernels.overlap",
    "geometry.kernels.voting",
    "geometry.nms",
    "jit.arrays",
    "jit.compiler",
    "jit.simd",
    "jit.sorting",
    "model.channels",
    "model.ferns",
    "model.lattices",
    "model.patches",
    "pipeline.kernels",
    "pipeline.layout",
    "scan.channels.layout",
    "scan.integral.kernels.patches",
}
KERNEL_MODULES = ("jit.*", "*.kernels", "*.kernels.*", "*_kernels")
GENERIC_TRAINING_MODULES = (
    "training.cascade_trainer",
    "training.class_trainer",
    "training.backends.boosting",
)


class Module(NamedTuple):
    directory: str
    is_package: bool
    tree: ast.Module


class Import(NamedTuple):
    importer: str
    module: str
    name: str | None  # None if the module itself is imported


def parse_modules():
    modules = {}
    for path in sorted(ROOT.rglob("*.py")):
        *directories, stem = path.relative_to(ROOT).with_suffix("").parts
        is_package = stem == "__init__"
        name = ".".join(directories if is_package else [*directories, stem])
        modules[name] = Module(".".join(directories), is_package, ast.parse(path.read_bytes()))
    return modules


MODULES = parse_modules()


def find_nodes(module, node_type):
    return [node for node in ast.walk(MODULES[module].tree) if isinstance(node, node_type)]


def get_package(module):
    return module.partition(".")[0]


@cache
def list_imported_names(importer):
    """Return the absolute dotted name of everything that `importer` imports."""
    names = [alias.name for node in find_nodes(importer, ast.Import) for alias in node.names]
    for node in find_nodes(importer, ast.ImportFrom):
        assert node.level == 0, f"{importer} has a relative import"
        names += [f"{node.module}.{alias.name}" for alias in node.names]
    return names


def list_internal_imports(importers=MODULES):
    imports = []
    for importer in importers:
        for dotted_name in list_imported_names(importer):
            if get_package(dotted_name) == "haarcli" and dotted_name != "haarcli.__version__":
                target = dotted_name.partition(".")[2]
                module, _, name = target.rpartition(".")
                imports.append(Import(importer, *((target, None) if target in MODULES else (module, name))))
    return imports


def find_defining_module(module, name):
    """Follow the re-exports of `__init__.py` files."""
    if name and MODULES[module].is_package:
        for re_export in list_internal_imports([module]):
            if re_export.name == name:
                return find_defining_module(re_export.module, name)
    return module


def list_exports(package):
    assignments = find_nodes(package, ast.Assign)
    values = [node.value for node in assignments if ast.unparse(node.targets[0]) == "__all__"]
    return ast.literal_eval(values[0]) if values else []


def is_public(module, name):
    if module in PUBLIC_MODULES:
        return True
    if "." in module and module not in PUBLIC_SUBPACKAGES:
        return False
    return name is None or (name in list_exports(module) if MODULES[module].is_package else name[0] != "_")


def list_identifiers(node):
    return {getattr(child, "id", None) or getattr(child, "attr", None) for child in ast.walk(node)} - {None}


def find_subclasses(*base_names):
    """Return the names of the direct and indirect subclasses."""
    classes = [node for module in MODULES for node in find_nodes(module, ast.ClassDef)]
    bases = [(node.name, ast.unparse(base).partition("[")[0]) for node in classes for base in node.bases]
    subclasses = set()
    while new_names := {name for name, base in bases if base in {*base_names, *subclasses}} - subclasses:
        subclasses |= new_names
    return subclasses


def is_view_type_check(node, view_types):
    """Match `isinstance`, `issubclass`, `type(view)`, a class pattern, or a probe for a view's attribute."""
    if isinstance(node, ast.MatchClass):
        return bool(list_identifiers(node.cls) & view_types)
    function = ast.unparse(node.func)
    if function in ("isinstance", "issubclass"):
        return bool(list_identifiers(node.args[1]) & view_types)
    is_probe = function in ("hasattr", "type") or (function == "getattr" and len(node.args) == 3)
    return is_probe and ast.unparse(node.args[0]).endswith(("view", "views[0]", "cascade"))


def test_every_package_has_layer():
    assert {get_package(module) for module in MODULES if module} == LAYER_INDICES.keys()


def test_packages_import_only_lower_layers():
    edges = {
        (get_package(importer), get_package(module))
        for importer, module, _ in list_internal_imports()
        if importer
    }
    assert ("detection", "scan") in edges
    assert not {
        (importer, imported)
        for importer, imported in edges
        if not imported or (importer != imported and LAYER_INDICES[importer] <= LAYER_INDICES[imported])
    }


def test_directories_have_no_import_cycle():
    """A directory's files form one node, apart from its subdirectories. So does each top-level module."""
    dependencies = defaultdict(set)
    for importer, module, name in list_internal_imports():
        if not MODULES[importer].is_package:
            definition = find_defining_module(module, name)
            source, target = (MODULES[member].directory or member for member in (importer, definition))
            dependencies[source] |= {target} - {source}
    assert "training.config" in dependencies["training.data"]
    TopologicalSorter(dependencies).prepare()  # raises a `CycleError` that lists the cycle


def test_packages_import_only_public_names():
    assert not is_public("training.cascade_trainer", "CascadeTrainer")
    assert not [
        f"{importer} imports {module}.{name or '*'}"
        for importer, module, name in list_internal_imports()
        if importer not in ("", "__main__")
        and get_package(importer) != get_package(module)
        and not is_public(module, name)
    ]


def find_importers(*libraries):
    return {name for name in MODULES if set(map(get_package, list_imported_names(name))) & set(libraries)}


def test_only_kernels_and_jit_import_numba():
    importers = find_importers("numba", "llvmlite")
    assert "jit.compiler" in importers
    assert not {name for name in importers if not any(fnmatch(name, pattern) for pattern in KERNEL_MODULES)}


def test_only_cli_imports_click():
    assert set(map(get_package, find_importers("click"))) == {"cli"}


def test_only_file_formats_and_backend_selection_check_view_type():
    view_types = find_subclasses("View") | {"TreeCascade", "FernCascade"}
    assert view_types >= {"TreeView", "FernView"}
    sites = [
        f"{module}:{node.lineno}"
        for module in MODULES
        for node in find_nodes(module, ast.Call | ast.MatchClass)
        if not module.startswith("model.io.") and is_view_type_check(node, view_types)
    ]
    allowed_prefixes = (
        "scan.",
        "opencv_compat.classifier:",
        "training.postopt.api:",
    )  # each selects a backend
    assert [site for site in sites if not site.startswith(allowed_prefixes)] == []
    for prefix in allowed_prefixes:
        assert len([site for site in sites if site.startswith(prefix)]) <= 1, sites


@pytest.mark.parametrize("module", GENERIC_TRAINING_MODULES)
def test_generic_training_module_imports_no_concrete_type(module):
    concrete_types = find_subclasses(
        "View", "FeatureBackend", "TrainingConfig", "CascadeTrainer", "ClassTrainer"
    )
    concrete_types |= {"TreeCascade", "FernCascade", "HaarFeatures", "LbpFeatures", "Trees"}
    assert concrete_types >= {"FernView", "HaarBackend", "TreeConfig", "FernCascadeTrainer"}
    concrete_modules = {"training.backends.registry"} | {
        name
        for name in MODULES
        if get_package(name) == "training"
        and concrete_types & {node.name for node in find_nodes(name, ast.ClassDef)}
    }
    imports = list_internal_imports([module])
    assert not [item for item in imports if item.name in concrete_types or item.module in concrete_modules]
    assert not list_identifiers(MODULES[module].tree) & concrete_types
