"""The encoder-cache connector. vLLM imports this module by its path, and nothing else does.

The scheduler's instance opens and checks each request's items, and sends their rows to the workers' instances with
the step that needs them. So a bad item fails its own request, and a worker never meets one.
"""

from copy import copy
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from vllm.distributed.ec_transfer.ec_connector.base import ECConnectorBase, ECConnectorMetadata, ECConnectorRole
from vllm.logger import init_logger
from vllm.multimodal.inputs import MultiModalBatchedField, MultiModalFieldElem, MultiModalKwargsItem

from mmproj.encoding.loading import load_prompter
from mmproj.encoding.recipe import recipes_of
from mmproj.errors import MmprojError, PromptError
from mmproj.serving.vllm.parcels import FIELD, unpacked
from mmproj.store import open_store

_log = init_logger("vllm.mmproj")


@dataclass
class Loads(ECConnectorMetadata):
    """The rows that one step needs, by vLLM's name for each item."""

    rows: dict[str, Tensor] = field(default_factory=dict)


class Connector(ECConnectorBase):
    def __init__(self, vllm_config: Any, role: ECConnectorRole) -> None:
        super().__init__(vllm_config, role)
        self._dtype, self._device = vllm_config.model_config.dtype, vllm_config.device_config.device
        if role is ECConnectorRole.SCHEDULER:
            given = vllm_config.ec_transfer_config.ec_connector_extra_config
            self._prompter = load_prompter(given["model"], given["revision"])
            self._widths = {modality: each.widths for modality, each in recipes_of(self._prompter.config).items()}
            self._stores = [open_store(str(folder)) for folder in given["stores"]]
            self._scheduling = vllm_config.scheduler_config
            # An item whose tokens attend both ways must go in one step. vLLM sees to that on CUDA and ROCm alone.
            self._scheduling.disable_chunked_mm_input |= vllm_config.model_config.is_mm_prefix_lm
            self._opened: dict[str, dict[str, Tensor]] = {}
            """For each request that has had its turn, its items' rows. A preempted one needs them again."""
            self._refused, self._loads = set[str](), Loads()

    def ensure_cache_available(self, request: Any, num_computed_tokens: int) -> bool:
        """Requests that bring their own media, such as those of `for_vllm`, are not the connector's."""
        parcels = (request.ec_transfer_params or {}).get(FIELD)
        if parcels is None or request.request_id in self._opened:
            return True
        try:
            self._opened[request.request_id] = {
                item.identifier: self._rows(item, parcels) for item in request.mm_features
            }
        except (MmprojError, AttributeError, KeyError, TypeError, ValueError) as error:
            _log.error("Request %s has an item that cannot be used: %r", request.request_id, error)
            self._refused.add(request.request_id)
            return False
        # Or each worker would be sent the parcels too. Other requests may share the original.
        request.sampling_params = lean = copy(request.sampling_params)
        lean.extra_args = {name: value for name, value in lean.extra_args.items() if name != "ec_transfer_params"}
        return True

    def _rows(self, item: Any, parcels: Any) -> Tensor:
        """It also gives vLLM's item the facts, such as grids, from which its model works out positions."""
        embedding, place = unpacked(item.mm_hash, parcels[item.mm_hash], self._stores), item.mm_position
        self._prompter.check(embedding)
        shapes = [(place.get_num_embeds(), width) for width in self._widths[embedding.modality]]
        if embedding.modality != item.modality or [level.shape for level in embedding.levels] != shapes:
            raise PromptError(f"{embedding} does not fit its place, which takes {item.modality} of {shapes}")
        if self._scheduling.disable_chunked_mm_input and place.length > self._scheduling.max_num_batched_tokens:
            raise PromptError(f"its {place.length} tokens must go in one step; raise max_num_batched_tokens")
        facts, kind = self._prompter.lm.handoff.vllm_facts(embedding), MultiModalBatchedField(keep_on_cpu=True)
        item.data = MultiModalKwargsItem({name: MultiModalFieldElem(fact, kind) for name, fact in facts.items()})
        return embedding.side_by_side.to(self._dtype)

    def take_unavailable_requests(self) -> set[str]:
        refused, self._refused = self._refused, set()
        return refused

    def has_cache_item(self, identifier: str) -> bool:
        return any(identifier in rows for rows in self._opened.values())

    def update_state_after_alloc(self, request: Any, index: int) -> None:
        name = request.mm_features[index].identifier
        self._loads.rows |= next(({name: rows[name]} for rows in self._opened.values() if name in rows), {})

    def build_connector_meta(self, scheduler_output: Any) -> Loads:
        loads, self._loads = self._loads, Loads()
        return loads

    def request_finished(self, request: Any) -> tuple[bool, None]:
        self._opened.pop(request.request_id, None)
        return False, None

    def start_load_caches(self, encoder_cache: dict[str, Tensor], **_: Any) -> None:
        encoder_cache |= {name: rows.to(self._device) for name, rows in self._get_connector_metadata().rows.items()}

    def save_caches(self, encoder_cache: dict[str, Tensor], mm_hash: str, **_: Any) -> None:
        """An engine without a tower makes none."""
