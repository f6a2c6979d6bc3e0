"""The front end of a multimodal LM, without the LM: images, audio and video become its embeddings."""

from mmproj.builders import build_audio_projection_graph, build_join_graph, build_vision_projection_graph
from mmproj.checkpoint import Checkpoint
from mmproj.encoding.cache import Cache
from mmproj.encoding.counting import count_tokens
from mmproj.encoding.frontend import FrontEnd
from mmproj.encoding.loading import load, load_config, load_prompter
from mmproj.encoding.opening import open_checkpoint
from mmproj.encoding.stream import AudioStream
from mmproj.errors import (
    CheckpointError,
    ConfigError,
    GraphError,
    MediaError,
    MmprojError,
    NonFiniteError,
    PromptError,
    ServiceError,
    StoreError,
)
from mmproj.export import export_onnx
from mmproj.hir import ProjectionGraph
from mmproj.jobs.bulk import embed
from mmproj.jobs.estimating import estimate
from mmproj.jobs.precomputing import precompute
from mmproj.media import Page, TimeRange, Video, load_audio, load_image, load_video, pages_of
from mmproj.prompt import Batch, Collator, Prompt, Prompter, drop_tower, restore_tower
from mmproj.runtime import Plan, bind, compare, profile, transform
from mmproj.serving.remote import Remote, connect
from mmproj.serving.vllm.generating import generate
from mmproj.serving.vllm.requests import Answer
from mmproj.serving.vllm.settings import vllm_settings
from mmproj.spec.config import Config
from mmproj.spec.embedding import Embedding, Piece, load_embedding
from mmproj.store import Store, Stores, merge, open_store
from mmproj.tools.bundles import extract, load_graph, save_graph
from mmproj.tools.inspection import graph_inputs, join_sizes, summary

__all__ = [
    "Answer",
    "AudioStream",
    "Batch",
    "Cache",
    "Checkpoint",
    "CheckpointError",
    "Collator",
    "Config",
    "ConfigError",
    "Embedding",
    "FrontEnd",
    "GraphError",
    "MediaError",
    "MmprojError",
    "NonFiniteError",
    "Page",
    "Piece",
    "Plan",
    "ProjectionGraph",
    "Prompt",
    "PromptError",
    "Prompter",
    "Remote",
    "ServiceError",
    "Store",
    "StoreError",
    "Stores",
    "TimeRange",
    "Video",
    "bind",
    "build_audio_projection_graph",
    "build_join_graph",
    "build_vision_projection_graph",
    "compare",
    "connect",
    "count_tokens",
    "drop_tower",
    "embed",
    "estimate",
    "export_onnx",
    "extract",
    "generate",
    "graph_inputs",
    "join_sizes",
    "load",
    "load_audio",
    "load_config",
    "load_embedding",
    "load_graph",
    "load_image",
    "load_prompter",
    "load_video",
    "merge",
    "open_checkpoint",
    "open_store",
    "pages_of",
    "precompute",
    "profile",
    "restore_tower",
    "save_graph",
    "summary",
    "transform",
    "vllm_settings",
]
