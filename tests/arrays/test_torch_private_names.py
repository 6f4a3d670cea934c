"""torch's private names stand in one file, which says so when one is missing."""

import ast
import runpy
from pathlib import Path

import pytest
import torch

import einfold

SOURCE = Path(einfold.__file__).parent
NAMED_TUPLES_OWN = {"_asdict", "_fields", "_make", "_replace"}
# What an experts implementation of transformers has to call.
TRANSFORMERS_OWN = {"_apply_gate", "_apply_post_expert_norm"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


def imported(node):
    """The dotted names that a statement takes from other packages."""
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom) and not node.level:
        return [f"{node.module}.{alias.name}" for alias in node.names]
    return []


def private_names(source):
    """In a module that imports torch, any object but `self` may be torch's, so all their private names count."""
    nodes = list(ast.walk(ast.parse(source)))
    dotted = [name for node in nodes for name in imported(node) if name.split(".")[0] == "torch"]
    for node in nodes if dotted else ():
        match node:
            case ast.Attribute(value=owner, attr=name) if ast.unparse(owner) not in ("self", "cls"):
                dotted.append(name)
            case ast.Call(func=ast.Name("getattr" | "hasattr"), args=[_, ast.Constant(name), *_]):
                dotted.append(name)
            case ast.Constant(str(text)) if text.startswith("torch.") and " " not in text:
                dotted.append(text)
    found = {part for name in dotted for part in name.split(".") if is_private(part)}
    return found - NAMED_TUPLES_OWN - TRANSFORMERS_OWN


@pytest.mark.parametrize(
    "line",
    [
        "torch._hidden()",
        "tensor._hidden()",
        "self._cuda._hidden()",
        "import torch._hidden",
        "from torch._hidden import shown",
        "from torch.cuda import _hidden",
        "getattr(torch, '_hidden', None)",
        "import_module('torch.distributed._hidden')",
    ],
)
def test_the_search_finds_each_way_to_a_private_name(line):
    assert private_names(f"import torch\n{line}") == {"_hidden"}


def test_only_one_file_has_private_names():
    found = {str(file.relative_to(SOURCE)): private_names(file.read_text()) for file in SOURCE.rglob("*.py")}
    assert [name for name, names in found.items() if names] == ["arrays/torch_private.py"], found


def bound_again():
    return runpy.run_path(str(SOURCE / "arrays/torch_private.py"), run_name="einfold.arrays.bound_again")


@pytest.mark.parametrize(
    ("owner", "name"),
    [(torch._C, "_len_torch_dispatch_stack"), (torch.autograd.forward_ad, "_current_level"), (torch, "_check")],
)
def test_a_missing_name_that_every_call_needs_is_reported(monkeypatch, owner, name):
    monkeypatch.delattr(owner, name)
    with pytest.raises(ImportError) as caught:
        bound_again()
    assert f"einfold needs {owner.__name__}.{name}, which torch {torch.__version__} lacks" in str(caught.value)


def test_a_missing_name_that_one_feature_needs_stops_only_that_feature(monkeypatch):
    monkeypatch.delattr(torch, "_int_mm")
    names = bound_again()
    assert names["is_tracing"] is torch._C._is_tracing
    with pytest.raises(ImportError, match=r"einfold needs torch\._int_mm, which torch .* lacks"):
        names["int_mm"](None, None)


def test_a_missing_name_of_a_process_group_is_reported():
    class ProcessGroup:
        pass

    with pytest.raises(ImportError, match=r"einfold needs ProcessGroup\._device_types, which torch .* lacks"):
        bound_again()["timeout_of"](ProcessGroup())
