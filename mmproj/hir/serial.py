"""A module as versioned JSON. Loading builds every node anew, so every fact is checked again."""

import base64
import hashlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from mmproj.errors import GraphError, MmprojError
from mmproj.hir.module import Module, Role
from mmproj.hir.node import Node, op_named
from mmproj.hir.ops import Constant

FORMAT, VERSION = "mmproj-graph", 2

_BODY = ("nodes", "outputs", "spellings", "roles")
_DTYPES = {
    name: getattr(torch, name) for name in ("bool", "uint8", "int8", "int32", "int64", "float16", "bfloat16", "float32")
}


def to_json(module: Module) -> dict[str, Any]:
    numbers = {node: number for number, node in enumerate(module.nodes)}

    def written(arg: Any) -> Any:
        if isinstance(arg, Node):
            return {"node": numbers[arg]}
        if isinstance(arg, torch.dtype):
            return {"dtype": str(arg).removeprefix("torch.")}
        if isinstance(arg, Constant):
            array = arg.tensor.numpy()
            data = base64.b64encode(array.tobytes()).decode()
            return {"constant": arg.key.rpartition("@")[0], "type": array.dtype.str, "shape": array.shape, "data": data}
        return arg

    body = {
        "nodes": [
            [n.op.name, list(map(written, n.args)), [numbers[guard] for guard in n.controls]] for n in module.nodes
        ],
        "outputs": [[name, numbers[node]] for name, node in module.outputs.items()],
        "spellings": module.spellings,
        "roles": module.roles,
    }
    return {"format": FORMAT, "version": VERSION, "sha256": _digest(body), **body}


def from_json(saved: Any) -> Module:
    if not isinstance(saved, Mapping) or saved.get("format") != FORMAT:
        raise GraphError("it is not a saved graph")
    if saved.get("version") not in (1, VERSION):
        raise GraphError(f"it is a graph of format version {saved.get('version')}; upgrade mmproj to open it")
    if saved.get("sha256") != _digest({key: saved[key] for key in _BODY if key in saved}):
        raise GraphError("it is damaged: its content does not match its checksum")
    nodes: list[Node] = []

    def read(arg: Any) -> Any:
        if not isinstance(arg, Mapping):
            return tuple(arg) if isinstance(arg, list) else arg
        if "constant" in arg:
            array = np.frombuffer(base64.b64decode(arg["data"]), arg["type"]).reshape(arg["shape"])
            return Constant.of(arg["constant"], torch.from_numpy(array.copy()))
        return nodes[arg["node"]] if "node" in arg else _DTYPES[arg["dtype"]]

    try:
        saved = _from_version_1(saved) if saved["version"] == 1 else saved
        for name, args, controls in saved["nodes"]:
            nodes.append(Node.of(op_named(name), tuple(map(read, args)), tuple(nodes[guard] for guard in controls)))
        outputs = {name: nodes[at] for name, at in saved["outputs"]}
        roles = {name: Role(role) for name, role in saved["roles"].items()}
        return Module(outputs, tuple(map(dict, saved["spellings"])), roles)
    except MmprojError:
        raise
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise GraphError(f"its node {len(nodes)} is malformed ({error!r})") from error


def _from_version_1(saved: Mapping[str, Any]) -> dict[str, Any]:
    """There an output's name told its role, and a spelling was another prefix."""
    known = {"features": Role.FEATURES, "peak": Role.PEAK, "deepstack": Role.LEVEL}
    roles = {name: known[stem] for name, _ in saved["outputs"] if (stem := name.partition(".")[0]) in known}
    return {**saved, "roles": roles, "spellings": [{f"^{prefix}": other} for prefix, other in saved["spellings"]]}


def _digest(body: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()
