"""PaliGemma: SigLIP through one linear layer. Its LM reads the pictures and the question both ways."""

from collections.abc import Sequence
from typing import NoReturn

import torch
from torch import Tensor

from mmproj.builders.builder import Builder
from mmproj.builders.families.gemma3 import scaled
from mmproj.builders.family import Encoder, Family, token_id
from mmproj.builders.layers import linear
from mmproj.builders.layers.patches import resize_filter
from mmproj.builders.towers.vit import SPELLINGS, siglip
from mmproj.errors import PromptError
from mmproj.hir import Node
from mmproj.spec.config import Config
from mmproj.spec.dialect import Dialect, Placeholder, Speller, add_nothing
from mmproj.spec.embedding import Embedding
from mmproj.spec.geometry import Cutter, rule
from mmproj.spec.handoff import LookUp, PiecesHandoff


def vision(config: Config, g: Builder) -> Node:
    vit, w = siglip(config.model.section("vision_config")), g.weights("vision_tower.vision_model")
    patches = vit.patches(g)
    x = vit.normed_blocks(vit.siglip_stem(patches.pixels(config.image), vit.raster(patches), w), w)
    width = config.model.positive("projection_dim", 2048)
    return g.tokens(linear(g.features(x, patches.grid), g.weights("multi_modal_projector.linear"), width), patches.grid)


def cutter(config: Config) -> Cutter:
    vit, filter = siglip(config.model.section("vision_config")), resize_filter(config.image, 3)
    config.image.section("size").require(height=vit.image, width=vit.image)
    covered = vit.side * vit.patch
    return Cutter.whole(
        lambda picture: picture.resize(vit.image, vit.image, filter).crop(0, 0, covered, covered),
        {"filter": filter},
        rule("stretch", side=vit.image, kept=covered),
    )


class _Handoff(PiecesHandoff):
    """A token of type 0 sees all others of that type. One of type 1, in an answer, sees only those before it."""

    def token_inputs(self, token_types: Tensor) -> dict[str, Tensor]:
        return {"token_type_ids": torch.zeros_like(token_types)}

    def answer_inputs(self, answers: Tensor | None) -> dict[str, Tensor]:
        if answers is None:
            raise PromptError(
                "this model reads its question both ways, so it would see the very tokens that it is to predict; "
                "train it with answers_only=True"
            )
        return {"token_type_ids": answers.long()}

    def vllm_facts(self, embedding: Embedding) -> NoReturn:
        raise PromptError(
            "vLLM reads this model's question one way, so its answers would differ; use for_transformers()"
        )

    def text_embeddings(self, look_up: LookUp, ids: Tensor) -> Tensor:
        return scaled(look_up(self.tables, ids))

    def positions(self, length: int, runs: Sequence[tuple[range, Embedding]]) -> Tensor:
        return torch.arange(1, length + 1)


# It is no chat model, and publishes no template. Its pictures come first, wherever the message has them.
TEMPLATE = r"""
{%- if tools or messages | map(attribute="role") | list not in (["user"], ["user", "assistant"]) %}
    {{- raise_exception("this model takes one user message and at most one answer, with no system message or tools") }}
{%- endif %}
{%- for message in messages %}
    {%- set parts = [{"type": "text", "text": message.content}] if message.content is string else message.content %}
    {%- if loop.first %}{% for part in parts if part.type == "image" %}<image>{% endfor %}{{ bos_token }}{% endif %}
    {%- for part in parts if part.type == "text" %}{{ part.text }}{% endfor %}
    {{- "\n" if loop.first else eos_token }}
{%- endfor %}""".strip()


def dialect(config: Config, spell: Speller) -> Dialect:
    image = Placeholder(token_id(config, "image", 256_000), marker="<image>")
    return Dialect({"image": image}, _Handoff(), TEMPLATE, add_nothing)


FAMILY = Family(("paligemma",), image=Encoder(vision, cutter, "vision_config"), dialect=dialect, spellings=SPELLINGS)
