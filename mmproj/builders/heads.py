"""Ready projectors. A head is any function from features and a place for its weights to embeddings."""

from collections.abc import Callable

from mmproj.builders import layers
from mmproj.builders.builder import Weights
from mmproj.builders.graphs import build_graph, with_head
from mmproj.hir import Node, ProjectionGraph, Role, ops
from mmproj.spec.config import Config, Modality

Head = Callable[[Node, Weights], Node]

PREFIX = "projector"


def attach(config: Config, modality: Modality, head: Head) -> ProjectionGraph:
    """A model's graph up to its features, and then the head, whose weights' names start with "projector.".

    Args:
        config: From `load_config`.
        modality: "image", "video" or "audio".
        head: A function of the features and a place for weights.

    Raises:
        ConfigError: If the model takes no such media.
    """
    hir = build_graph(config, modality).hir
    (features,) = hir.named(Role.FEATURES)
    return ProjectionGraph.of(with_head(hir, head(hir.outputs[features], Weights(PREFIX))))


def stacked(x: Node, count: int) -> Node:
    """Each `count` rows of an item side by side. Its last group is filled with zeros.

    Args:
        x: Packed rows.
        count: How many become one.
    """
    if count == 1:
        return x
    return ops.frames(x, x.lengths, layers.ceil_div(x.lengths, count), count, count, 0).reshape(-1, count * x.width)


def linear(width: int, stack: int = 1) -> Head:
    """One linear layer.

    Args:
        width: That of the LM.
        stack: How many rows make one token.
    """
    return lambda x, w: layers.linear(stacked(x, stack), w["linear"], width)


def mlp(width: int, stack: int = 1, hidden: int | None = None) -> Head:
    """Two linear layers around a GELU.

    Args:
        width: That of the LM.
        stack: How many rows make one token.
        hidden: The width between them, which by default is the LM's.
    """
    return lambda x, w: layers.mlp(stacked(x, stack), w["up"], w["down"], hidden or width, width, layers.gelu)


def soft_pool(width: int, tokens: int) -> Head:
    """Each of `tokens` is a mean of the projected rows, weighted by their likeness to a learned query.

    Args:
        width: That of the LM.
        tokens: How many each piece gives.
    """

    def head(x: Node, w: Weights) -> Node:
        rows = layers.split_heads(layers.linear(layers.layer_norm(x, w["norm"]), w["linear"], width), 1)
        return _ask(w["queries"](tokens, width), rows, rows)

    return head


def cross_attention(width: int, tokens: int, heads: int = 8) -> Head:
    """Learned queries attend to the rows, and pass through an MLP.

    Args:
        width: That of the LM.
        tokens: How many each piece gives.
        heads: Of the attention.
    """

    def head(x: Node, w: Weights) -> Node:
        x, queries = layers.layer_norm(x, w["norm"]), w["queries"](tokens, width)
        k, v = (
            layers.split_heads(layers.linear(x, w[name], width, bias=name == "value"), heads)
            for name in ("key", "value")
        )
        y = layers.linear(_ask(queries, k, v), w["out"], width)
        return y + layers.mlp(layers.layer_norm(y, w["mlp_norm"]), w["up"], w["down"], 4 * width, width, layers.gelu)

    return head


def _ask(queries: Node, k: Node, v: Node) -> Node:
    counts = ops.ones(k.lengths) * queries.extent(0)
    answers = ops.query_attention(k, v, layers.split_heads(queries, k.extent(1)), k.lengths, counts, k.width**-0.5)
    return answers.reshape(-1, queries.width)
