"""Generating with a `vllm.LLM` in this process. Its own `generate` would silently drop items that come this way."""

import uuid
from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import Any

import torch

from mmproj.errors import MmprojError, PromptError, ServiceError
from mmproj.prompt.placement import Placement
from mmproj.serving.vllm.requests import NO_CONNECTOR, UNUSABLE, Answer, request_for


def answers(
    llm: Any, prompts: Iterable[Placement], sampling: Mapping[str, Any]
) -> Generator[tuple[int, Answer | MmprojError]]:
    """Each prompt's number with its outcome, as they finish. Prompts are taken only as the engine has room."""
    from vllm.exceptions import VLLMValidationError

    engine, call, running = llm.llm_engine, uuid.uuid4().hex, dict[str, int]()
    if getattr(engine.vllm_config.ec_transfer_config, "ec_connector", None) != "Connector":
        raise ServiceError(NO_CONNECTOR)
    if engine.has_unfinished_requests():
        raise ServiceError("this engine has unfinished requests, whose answers would be lost")

    def finished(leaving: int) -> Iterator[tuple[int, Answer | MmprojError]]:
        while len(running) > leaving:
            yield from ((running.pop(each.request_id), _answer(each)) for each in engine.step() if each.finished)

    try:
        for number, prompt in enumerate(prompts):
            try:
                request = request_for(prompt)
                parameters = _parameters(llm, sampling, request.get("ec_transfer_params"))
                engine.add_request(f"{call}-{number}", _engine_input(request), parameters)
                running[f"{call}-{number}"] = number
            except PromptError as error:
                yield number, error
            except (ValueError, VLLMValidationError) as error:
                yield number, PromptError(f"vLLM refuses it: {error}")
            yield from finished(leaving=2 * engine.vllm_config.scheduler_config.max_num_seqs)
        yield from finished(leaving=0)
    finally:
        engine.abort_request(list(running))


def _parameters(llm: Any, sampling: Mapping[str, Any], parcels: Any) -> Any:
    """As on a server, the model's own defaults hold where none is given, and an answer may fill the context."""
    from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

    settings = {"max_tokens": None, **llm.model_config.get_diff_sampling_param(), **sampling}
    if isinstance(structure := settings.get("structured_outputs"), Mapping):
        settings["structured_outputs"] = StructuredOutputsParams(**structure)
    extra = {"ec_transfer_params": parcels}
    return SamplingParams(**settings, extra_args=extra, output_kind=RequestOutputKind.FINAL_ONLY)


def _engine_input(request: Mapping[str, Any]) -> Any:
    from vllm.inputs import mm_input, tokens_input
    from vllm.multimodal.inputs import MultiModalKwargsItem, MultiModalKwargsItems, PlaceholderRange

    def place(offset: int, length: int, is_embed: list[bool] | None) -> Any:
        return PlaceholderRange(offset, length, is_embed and torch.tensor(is_embed))

    if "features" not in request:
        return tokens_input(request["token_ids"])
    keys, places = dict(request["features"]["mm_hashes"]), request["features"]["mm_placeholders"]
    return mm_input(
        prompt_token_ids=request["token_ids"],
        mm_kwargs=MultiModalKwargsItems({kind: [MultiModalKwargsItem() for _ in keys[kind]] for kind in keys}),
        mm_hashes=keys,
        mm_placeholders={kind: [place(**each) for each in places[kind]] for kind in keys},
    ) | {"mm_metadata_only": {kind: set(range(len(keys[kind]))) for kind in keys}}


def _answer(result: Any) -> Answer | MmprojError:
    (output,) = result.outputs
    if output.finish_reason == "error":
        return PromptError(UNUSABLE)
    logprobs = [{token: each.logprob for token, each in step.items()} for step in output.logprobs or ()]
    return Answer(output.text, list(output.token_ids), output.finish_reason, logprobs)
