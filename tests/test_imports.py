import ast
import subprocess
import sys
from pathlib import Path

import fastmb

OPS_SCRIPT = """
from fastmb import CascadeGCN, CHCFLoss, Pairs, rank_of, top_k
edges = [torch.tensor([[0, 1], [1, 0]])] * 2
pairs = Pairs.from_edges(edges, num_users=2, num_items=3)
users, items = CascadeGCN(edges, num_users=2, num_items=3)()
CHCFLoss(2, 3, 2)(users, items, pairs).backward()
rank_of(users, items, top_k(users, items, 2)[1])
"""


def get_new_imports(setup_code, code):
    """Return the non-stdlib modules that `code` imports after `setup_code`, in a new process."""
    script = (
        f"import sys\n{setup_code}\ninitial_modules = set(sys.modules)\n"
        f"{code}\nprint(*sys.modules.keys() - initial_modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()[-1]
    return {name for name in modules.split() if name.split(".")[0] not in sys.stdlib_module_names}


def test_ops_and_modules_import_only_torch_and_numpy():
    new_imports = get_new_imports("import torch, numpy", OPS_SCRIPT)
    assert {name.split(".")[0] for name in new_imports} <= {"fastmb", "numpy", "torch"}
    assert "torch._dynamo" not in new_imports


def test_cli_help_does_not_import_torch():
    code = "from fastmb.cli import app\napp(['train', '--help'], standalone_mode=False)"
    assert not get_new_imports("", code) & {"torch", "numpy", "pandas", "duckdb"}


# A module may import from the same layer or a later one. "" is fastmb/__init__.py.
LAYERS = [
    "__main__",
    "cli",
    "",
    "recommender",
    "diagnostics",
    "training",
    "evaluation",
    "inference",
    "models",
    "data",
    "nn",
    "ops",
    "kernels",
    "storage",
    "distributed",
    "settings",
    "errors",
]


def get_layer_index(module_name):
    name = [*module_name.split("."), ""][1]
    return LAYERS.index(name)


def iter_imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            for alias in node.names:
                is_submodule = node.module == "fastmb" and alias.name not in fastmb.__all__
                yield f"fastmb.{alias.name}" if is_submodule else node.module


def test_imports_follow_layer_order():
    package_directory = Path(fastmb.__file__).parent
    paths = [
        directory / name
        for directory, _, names in package_directory.walk(follow_symlinks=True)
        for name in names
    ]
    modules = {
        ".".join(path.relative_to(package_directory.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        ): path
        for path in paths
        if path.suffix == ".py"
    }
    assert "fastmb.kernels.chcf" in modules
    violations = [
        (name, imported)
        for name, path in modules.items()
        for imported in iter_imported_modules(path)
        if imported.split(".")[0] == "fastmb" and get_layer_index(imported) < get_layer_index(name)
    ]
    assert not violations


def test_plain_model_does_not_import_lightgbm():
    code = """
from fastmb import Recommender
from fastmb.data import synthetic
Recommender(history=False, dim=4, epochs=1).fit(synthetic.shop(50, 30, 900)).recommend()
"""
    assert "lightgbm" not in get_new_imports("", code)
