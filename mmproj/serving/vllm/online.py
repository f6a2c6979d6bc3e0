"""Generating with a running `vllm serve`, through its token API."""

from collections.abc import Generator, Iterable, Mapping
from typing import Any

from mmproj.errors import MmprojError, PromptError, ServiceError
from mmproj.plumbing.threads import ahead
from mmproj.prompt.placement import Placement
from mmproj.serving.client import Client
from mmproj.serving.vllm.requests import NO_CONNECTOR, UNUSABLE, Answer, request_for

IN_FLIGHT = 128
SERVER_SETTINGS = {"enable_scale_out": True, "return_tokens_as_token_ids": True}
"""What `vllm serve` needs besides `vllm_settings`."""


def answers(
    url: str, token: str | None, prompts: Iterable[Placement], sampling: Mapping[str, Any]
) -> Generator[tuple[int, Answer | MmprojError]]:
    """Each prompt's number with its outcome."""
    client = Client(url.rstrip("/").removesuffix("/v1"), token, patience=None)

    def ask(prompt: Placement) -> Answer | MmprojError:
        try:
            body = request_for(prompt) | {"sampling_params": dict(sampling), "output_mode": "text"}
        except PromptError as error:
            return error
        reply = client.request("POST", "/inference/v1/generate", json=body)
        if reply.status_code == 404 or "require an EC consumer" in reply.text * reply.is_error:
            raise ServiceError(NO_CONNECTOR)
        if reply.status_code in (400, 500):
            return PromptError(UNUSABLE if reply.is_server_error else f"vLLM refuses it: {reply.text[:1000]}")
        if not reply.is_success:
            raise client.refusal(reply)
        return _answer(reply.json()["choices"][0])

    yield from enumerate(ahead(ask, prompts, IN_FLIGHT))


def _answer(choice: Mapping[str, Any]) -> Answer:
    steps = (choice.get("logprobs") or {}).get("content", ())
    if not all(step["token"].startswith("token_id:") for step in steps):
        raise ServiceError(NO_CONNECTOR)
    logprobs = [
        {int(each["token"].removeprefix("token_id:")): each["logprob"] for each in (step, *step["top_logprobs"])}
        for step in steps
    ]
    return Answer(choice["text"], choice["token_ids"], choice["finish_reason"], logprobs)
