"""One call that generates, with vLLM in this process or on a server."""

from collections.abc import Iterable
from contextlib import closing
from typing import Any

from mmproj.errors import MmprojError, PromptError
from mmproj.prompt.placement import Placement
from mmproj.serving.vllm import offline, online

SAMPLING = (
    *("max_tokens", "min_tokens", "temperature", "top_p", "top_k", "min_p", "seed", "logprobs"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "bad_words", "allowed_token_ids"),
    *("stop", "stop_token_ids", "ignore_eos", "include_stop_str_in_output", "skip_special_tokens"),
    "structured_outputs",
)
"""A server passes over a name that it does not know, so names are checked here."""


def generate(
    engine: Any,
    prompts: Placement | Iterable[Placement],
    *,
    token: str | None = None,
    return_exceptions: bool = False,
    **sampling: Any,
) -> Any:
    """vLLM's Answer to a prompt, or a list of its answers to several.

    Args:
        engine: A `vllm.LLM` made with `vllm_settings`, or the address of a `vllm serve` that was started with them.
        prompts: From `prepare`. A generator's are taken as the engine has room, so they need not all fit in memory.
        token: The server's API key.
        return_exceptions: Give a prompt's error in the place of its answer, and answer the others.
        sampling: Those of vLLM's SamplingParams that shape one answer, such as `max_tokens` and `temperature`.

    Raises:
        PromptError: If vLLM refuses a prompt, or an embedding is missing from its stores or is of another model.
        ServiceError: If the engine cannot be reached, or was started without those settings.

    Example:
        mmproj.generate(llm, front.prepare(messages), max_tokens=50).text
    """
    if unknown := sampling.keys() - SAMPLING:
        raise PromptError(f"generate does not take {min(unknown)!r}; it takes {', '.join(SAMPLING)}")
    if token is not None and not isinstance(engine, str):
        raise PromptError("a token is for a server, and this engine is in the process")
    listed = [prompts] if isinstance(prompts, Placement) else prompts
    stream = (
        online.answers(engine, token, listed, sampling)
        if isinstance(engine, str)
        else offline.answers(engine, listed, sampling)
    )
    outcomes = {}
    with closing(stream):
        for number, outcome in stream:
            if isinstance(outcome, MmprojError) and not return_exceptions:
                raise type(outcome)(f"prompt {number}: {outcome}")
            outcomes[number] = outcome
    return outcomes[0] if listed is not prompts else [outcomes[number] for number in range(len(outcomes))]
