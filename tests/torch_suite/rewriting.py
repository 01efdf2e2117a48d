"""Loads PyTorch's own DDP tests from the installed torch, so that they run on CPUs and with any class.

Only that module is rewritten, in memory. Neither torch's DDP nor gradslab is patched.
"""

import ast
import importlib.util
import os
import sys
import types
from pathlib import Path

import torch

RANKS = 2
NAME = "DistributedDataParallel"
_MODULE = "torch.testing._internal.distributed.distributed_test"


def _on_cpu(place):
    is_gpu = type(place) is int or (isinstance(place, str | torch.device) and "cuda" in str(place))
    return torch.device("cpu") if is_gpu else place


def _moved(value):
    return value.clone() if torch.is_tensor(value) else value


class _NoGpu:
    """The tests' `torch.cuda`."""

    def __getattr__(self, name):
        answers = {"device_count": RANKS, "current_device": 0, "is_available": False}
        answers |= dict.fromkeys(("set_device", "synchronize", "manual_seed"))
        return (lambda *args, **kwargs: answers[name]) if name in answers else getattr(torch.cuda, name)


def _call(helper, node):
    return ast.Call(ast.Name(helper.__name__, ast.Load()), [node], [])


class _ForCpus(ast.NodeTransformer):
    def visit_FunctionDef(self, node):
        # torch switches off its flaky tests on Linux.
        node.decorator_list = [d for d in node.decorator_list if "skipIf(IS_LINUX" not in ast.unparse(d)]
        for each in ast.walk(node) if node.name == "test_ddp_uneven_inputs" else ():
            if isinstance(each, ast.Constant) and each.value == 1000:
                each.value = 24  # the side of an image
        return self.generic_visit(node)

    def visit_Attribute(self, node):
        if node.attr == NAME:
            return ast.Name(NAME, ast.Load())
        if node.attr == "cuda" and getattr(node.value, "id", None) == "torch":
            return ast.Name("_no_gpu", ast.Load())
        return self.generic_visit(node)

    def visit_Call(self, node):
        self.generic_visit(node)
        method = getattr(node.func, "attr", None)
        if method == "cuda":
            return _call(_moved, node.func.value)
        if method == "to" and node.args:
            node.args[0] = _call(_on_cpu, node.args[0])
        for keyword in node.keywords:
            if keyword.arg == "device":
                keyword.value = _call(_on_cpu, keyword.value)
            elif keyword.arg in ("device_ids", "output_device") and getattr(node.func, "id", None) == NAME:
                keyword.value = ast.Constant(None)
        return node


def _reaching_ddp(tree):
    """The methods of the tests' base class that name DDP, or a method that does; and all its methods."""
    base = next(n for n in ast.walk(tree) if isinstance(n, ast.ClassDef) and n.name == "_DistTestBase")
    uses = {
        method.name: {getattr(node, "attr", getattr(node, "id", None)) for node in ast.walk(method)}
        for method in base.body
        if isinstance(method, ast.FunctionDef)
    }
    found = {NAME}
    while more := {name for name, used in uses.items() if used & found} - found:
        found |= more
    return found, list(uses)


def load():
    """The module, and the names of its tests that reach DDP. It changes this process for good."""
    os.environ.update(BACKEND="gloo", WORLD_SIZE=str(RANKS), PYTORCH_PRINT_REPRO_ON_FAILURE="0")
    os.environ.update(TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1")  # one test reloads a hook that it has pickled
    from torch.testing._internal import common_distributed as helpers

    helpers.skip_if_no_gpu = lambda test: test
    helpers.skip_if_lt_x_gpu = lambda *args, **kwargs: lambda test: test
    helpers.init_multigpu_helper = lambda size, backend: {rank: [rank] for rank in range(size)}
    path = importlib.util.find_spec(_MODULE).origin
    tree = ast.fix_missing_locations(_ForCpus().visit(ast.parse(Path(path).read_text())))
    module = sys.modules[_MODULE] = types.ModuleType(_MODULE)
    vars(module).update(__file__=path, _on_cpu=_on_cpu, _moved=_moved, _no_gpu=_NoGpu())
    exec(compile(tree, path, "exec"), vars(module))
    reaching, methods = _reaching_ddp(tree)
    tests = (name for name in vars(module.DistributedTest._DistTestBase) if name.startswith("test_"))
    # A parametrized test's name begins with its method's.
    return module, sorted(
        name for name in tests if max(filter(name.startswith, methods), key=len) in reaching
    )
