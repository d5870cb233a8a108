"""The form of all that crosses the wire between a client and a worker, as text that is the same under every Python."""

import ast
import dataclasses
import hashlib
import importlib
import inspect
import pkgutil
import sys
import textwrap
import typing

from dtrain.core.model import Model
from dtrain.core.wire import pack, unpack
from dtrain.job import collect, submit
from dtrain.job.placement import Placement
from dtrain.net import messages
from dtrain.net.channel import Channel
from dtrain.report.records import FitReport
from dtrain.worker import dask_tasks, partitions
from dtrain.worker.install import install
from dtrain.worker.lazy import PartitionScorer
from dtrain.worker.session import Session

# What travels without being named in a request's signature: packed as a blob, in a Dask task, or beneath the messages.
_UNNAMED = [Model, Placement, install, pack, unpack, Channel._receive, partitions.tables, partitions.one_file]
_UNNAMED += [dask_tasks.hold_worker, dask_tasks.run_partition, dask_tasks.receive]
_UNNAMED += [submit.Order, collect.Result, FitReport, PartitionScorer, partitions.stage, partitions.score]


def fingerprint():
    return hashlib.sha256("\n".join(forms()).encode()).hexdigest()[:12]


def forms():
    """Describe each message and request, and each class of dtrain's that their annotations lead to."""
    found, waiting = {}, [*_UNNAMED, *_roots()]
    while waiting:
        each = waiting.pop()
        if (name := f"{each.__module__}.{each.__qualname__}") not in found:
            parts, annotations = (_class_form if inspect.isclass(each) else _function_form)(_tree(each))
            found[name] = f"{name}({', '.join(parts)})"
            waiting += [own for node in annotations for own in _classes(node, vars(sys.modules[each.__module__]))]
    return sorted(found.values())


def _roots():
    modules = [messages]
    for package in map(importlib.import_module, ["dtrain.worker", "dtrain.rank"]):
        names = [each.name for each in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")]
        modules += [importlib.import_module(name) for name in names if not name.endswith("__main__")]
    for module in modules:
        for each in _public(module):
            if getattr(each, "__module__", None) == module.__name__ and (_is_message(each) or _is_request(each)):
                yield each
    yield from filter(inspect.iscoroutinefunction, _public(Session))


def _public(owner):
    return [each for name, each in vars(owner).items() if not name.startswith("_")]


def _is_message(each):
    return inspect.isclass(each) and dataclasses.is_dataclass(each) and each.__dataclass_params__.frozen


def _is_request(each):
    """Whether a function is called with a worker's session or with a rank."""
    return inspect.isfunction(each) and any(map(_is_local, _tree(each).args.args))


def _is_local(argument):
    return argument.annotation is not None and ast.unparse(argument.annotation) in ("Session", "Rank")


def _tree(each):
    return ast.parse(textwrap.dedent(inspect.getsource(each))).body[0]


def _function_form(tree):
    """Names of arguments and defaults don't travel, but a default says that an argument may be left out."""
    arguments = [each for each in ast.walk(tree.args) if isinstance(each, ast.arg) and not _is_local(each)]
    annotations = [node for node in [*(each.annotation for each in arguments), tree.returns] if node]
    return [*map(ast.unparse, annotations), f"{len(tree.args.defaults)} optional"], annotations


def _class_form(tree):
    """An instance is pickled as its attributes: a dataclass's fields, or those that its methods set."""
    fields = [node for node in tree.body if isinstance(node, ast.AnnAssign)]
    stored = {
        node.attr
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"
    }
    parts = dict.fromkeys(stored, "") | {ast.unparse(node.target): ast.unparse(node.annotation) for node in fields}
    return sorted(map(": ".join, parts.items())), [*tree.bases, *(node.annotation for node in fields)]


def _classes(annotation, scope):
    waiting = [_named(node, scope) for node in ast.walk(annotation)]
    while waiting:
        waiting += typing.get_args(each := waiting.pop())  # of an alias
        if inspect.isclass(each) and each.__module__.startswith("dtrain."):
            yield each


def _named(node, scope):
    if isinstance(node, ast.Attribute):
        return getattr(_named(node.value, scope), node.attr, None)
    return scope.get(node.id) if isinstance(node, ast.Name) else None


if __name__ == "__main__":
    print(*forms(), f"Fingerprint: {fingerprint()}", sep="\n")
