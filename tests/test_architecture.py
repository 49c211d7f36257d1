import ast
import subprocess
import sys

from tests.commands import ROOT

PACKAGE = ROOT / "wisemae_ray"
# Each may import only what comes before it.
LAYERS = [
    *(
        "errors",
        "console",
        "allocator",
        "precision",
        "cuda_graphs",
        "config",
        "workspace",
        "targets",
        "cohort",
        "slides",
        "quality",
        "selection",
    ),
    *("encoders", "pretraining", "evaluation", "classifiers", "reporting", "viewer", "runtime", "stages", "commands"),
    *("api", "notebook", "__init__", "cli", "__main__"),
]


def imports():
    """Yield the top folder or file of each module, and the parts of each name that it imports."""
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = node.module.split(".") if isinstance(node, ast.ImportFrom) else []
                for alias in node.names:
                    yield path.relative_to(PACKAGE).parts[0].removesuffix(".py"), prefix + alias.name.split(".")


def test_imports_point_one_way():
    edges = {(importer, name[1]) for importer, name in imports() if name[0] == "wisemae_ray" and name[1] in LAYERS}

    assert {importer for importer, _ in imports()} == set(LAYERS)
    assert [edge for edge in edges if LAYERS.index(edge[0]) < LAYERS.index(edge[1])] == []


def test_only_the_runtime_imports_ray():
    # The notebook functions name a type of Ray's, and no more.
    assert {importer for importer, name in imports() if name[0] == "ray"} == {"runtime", "notebook"}


def test_importing_the_package_loads_nothing_heavy():
    script = "import sys, wisemae_ray, wisemae_ray.cli; wisemae_ray.load_config(); print(*sys.modules)"

    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()

    assert "wisemae_ray" in modules
    assert not {"torch", "ray", "pandas", "numpy"} & set(modules)
