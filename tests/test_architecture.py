import ast
import subprocess
import sys

from tests.commands import ROOT

PACKAGE = ROOT / "wisemae_ray"


def importers_of(prefix):
    found = set()
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            names += [node.module] if isinstance(node, ast.ImportFrom) else []
            if any(f"{name}.".startswith(f"{prefix}.") for name in names):
                found.add(path.relative_to(PACKAGE).parts[0])
    return found


def test_imports_point_one_way():
    assert importers_of("ray") == {"stages", "notebook.py"}  # The latter names a type, and no more.
    assert importers_of("wisemae_ray.stages") <= {"api.py", "cli.py", "notebook.py", "stages"}


def test_importing_the_package_loads_nothing_heavy():
    script = "import sys, wisemae_ray, wisemae_ray.cli; wisemae_ray.load_config(); print(*sys.modules)"

    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()

    assert "wisemae_ray" in modules
    assert not {"torch", "ray", "pandas", "numpy"} & set(modules)
