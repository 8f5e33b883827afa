import importlib.util
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


def run_example(name):
    # runpy.run_path sets no __spec__, for which linecache raises a DeprecationWarning.
    spec = importlib.util.spec_from_file_location(name, EXAMPLES / f"{name}.py")
    spec.loader.exec_module(importlib.util.module_from_spec(spec))


@pytest.mark.parametrize(
    ("name", "expected_output"), [("two_tower", "New items"), ("mlp_scorer", "top 10")]
)
def test_example_script_passes_assertions(name, expected_output, capsys):
    run_example(name)
    assert expected_output in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "required_module", "make_target", "expected_output"),
    [
        ("pyg_lightgcn", "torch_geometric", "pyg", "match PyG's"),
        ("recbole_model", "recbole", "recbole", "hit@10"),
    ],
)
def test_example_script_with_optional_dependency_passes_assertions(
    name, required_module, make_target, expected_output, capsys
):
    try:
        importlib.import_module(required_module)
    except (ImportError, AttributeError):  # PyG 2.8.1 raises AttributeError on torch 2.16
        pytest.skip(f"cannot import {required_module}; `make {make_target}` runs {name}.py")
    run_example(name)
    assert expected_output in capsys.readouterr().out
