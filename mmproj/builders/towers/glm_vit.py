"""GLM's vision tower: Qwen's layout with RMS norms and gates, merged by a convolution and a gated MLP."""

from collections.abc import Callable
from functools import partial

from mmproj.builders.builder import Builder, Weights
from mmproj.builders.layers import Block, activation, convolution, gated_mlp, gelu, layer_norm, linear, rms_norm
from mmproj.builders.layers.blocks import Layer
from mmproj.builders.layers.patches import CLIP_MEAN, CLIP_STD
from mmproj.builders.layers.resampling import cubic, stretched
from mmproj.builders.towers.qwen_vit import Projector, QwenVit
from mmproj.hir import Node
from mmproj.spec.config import Config


class GlmVit:
    """With `limit`, both sides of each gate are held within it."""

    def __init__(self, config: Config, g: Builder, video: bool, default_heads: int, limit: float | None = None) -> None:
        self.qwen, self.g, self.limit = QwenVit(config, video, 14, default_heads), g, limit
        self.settings, self.patches, self.w = self.qwen.settings, self.qwen.patches(g), g.weights("model.visual")
        self.act, eps = activation(self.settings, "hidden_act", "silu"), self.settings.positive("rms_norm_eps", 1e-5)
        self.norm = partial(rms_norm, eps=eps)
        g.depends_on(act=self.act.name, eps=eps, limit=limit)

    def with_table(self) -> Node:
        """The tower of GLM-4V, which adds learned positions."""
        settings, w = self.settings, self.w
        width, out = settings.positive("hidden_size", 1536), settings.positive("out_hidden_size", 4096)
        side = settings.positive("image_size", 336) // self.qwen.patch
        x = self.norm(self._embedded(width), w["post_conv_layernorm"])
        x = x + stretched(w["embeddings.position_embedding.weight"](side**2, width), self.patches, cubic)
        project = partial(self.qwen.packed, bias=settings.get("attention_bias", False))
        return self._merged(self._blocks(x, project, out, False), out, settings.positive("intermediate_size", 13_696))

    def with_normed_heads(self, merger_width: Callable[[int], int]) -> Node:
        """The later tower, which norms queries and keys. `merger_width` gives the merger's from that of the LM."""
        settings, bias = self.settings, self.settings.get("attention_bias", True)

        def project(x: Node, w: Weights) -> list[Node]:
            q, k, v = self.qwen.packed(x, w, bias)
            return [self.norm(q, w["q_norm"]), self.norm(k, w["k_norm"]), v]

        x, out = self._embedded(settings.positive("hidden_size", 1024)), settings.positive("out_hidden_size", 1536)
        x = self._blocks(x, project, settings.positive("intermediate_size", 4096), bias)
        return self._merged(x, out, merger_width(out))

    def _embedded(self, width: int) -> Node:
        return self.qwen.embed(self.patches, self.w, width, CLIP_MEAN, CLIP_STD, bias=True)

    def _gated(self, name: str, hidden: int, bias: bool) -> Layer:
        return gated_mlp(hidden, self.act, partial(linear, bias=bias), name, self.limit)

    def _blocks(self, x: Node, project: Projector, hidden: int, bias: bool) -> Node:
        attention = self.qwen.attention(self.patches, x.lengths, project, bias)
        for number in range(self.settings.positive("depth", 24)):
            x = Block(self.norm, attention, self._gated("mlp", hidden, bias))(x, self.w["blocks"][number])
        x = self.norm(x, self.w["post_layernorm"])
        self.g.features(self.patches.in_picture_order(x), self.patches.grid)
        return x

    def _merged(self, x: Node, width: int, hidden: int) -> Node:
        x = convolution(self.qwen.merged(x), self.w["downsample"], width, self.qwen.merge)
        x = gelu(layer_norm(linear(x, self.w["merger.proj"], width, bias=False), self.w["merger.post_projection_norm"]))
        return self.g.tokens(self._gated("merger", hidden, False)(x, self.w), self.patches.block_grid)
