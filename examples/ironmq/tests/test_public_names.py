"""The plug-in gets by with what batchsender publishes, as anyone's driver must."""

import ast
from importlib import import_module
from pathlib import Path

import pytest

import batchsender_ironmq
from batchsender.queues.toolkit import CloudDriver

PUBLIC_MODULES = {"batchsender", "batchsender.queues", "batchsender.queues.toolkit"}
SOURCES = sorted(Path(batchsender_ironmq.__file__).parent.glob("*.py"))


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def inherited_private_names():
    base = object.__new__(batchsender_ironmq.IronDriver)
    CloudDriver.__init__(base)
    return set(filter(is_private, [*dir(CloudDriver), *vars(base)]))


def private_uses(source):
    """Its imports of unpublished names, and the private attributes that are not its own."""
    nodes = list(ast.walk(ast.parse(source)))
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    found = own & inherited_private_names()
    found |= {node.attr for node in attributes if is_private(node.attr)} - own
    for node in nodes:
        match node:
            case ast.Import(names):  # Through a module, any of its names could be reached.
                found |= {each.name for each in names if each.name.split(".")[0] == "batchsender"}
            case ast.ImportFrom(module, names, 0) if module.split(".")[0] == "batchsender":
                public = import_module(module).__all__ if module in PUBLIC_MODULES else []
                found |= {each.name for each in names if each.name not in public}
    return found


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: path.name)
def test_the_plug_in_uses_only_public_names(path):
    assert private_uses(path.read_text()) == set()


@pytest.mark.parametrize(
    "source",
    [
        "import batchsender.queues",
        "from batchsender._core.errors import DestinationError",
        "from batchsender.queues.drivers.cloud import CloudDriver",
        "from batchsender.queues import connection",
        "self._make('orders')",
        "self._size_limits = {}",
        "async def _move(self): ...",
    ],
)
def test_the_check_finds_a_private_name(source):
    assert private_uses(source)
