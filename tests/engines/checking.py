"""What both engines are held to: transformers' log-probabilities, from its own processor and tower."""

import torch

STEPS = 3
BOUND = 1e-4


def expected(stock, messages, steps=STEPS):
    """The greedy tokens, and all log-probabilities at each."""
    how = {"do_sample": False, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    result = stock.model.generate(**stock.inputs([messages]), max_new_tokens=steps, **how)
    return result.sequences[0, -steps:].tolist(), torch.cat(result.logits).log_softmax(-1)


def distance(logprobs, wanted):
    """`logprobs` maps ids to log-probabilities, for each step."""
    pairs = zip(logprobs, wanted[1], strict=True)
    return max(abs(value - float(row[token])) for step, row in pairs for token, value in step.items())


def assert_agrees(tokens, logprobs, wanted):
    assert (worst := distance(logprobs, wanted)) < BOUND, f"a log-probability is off by {worst}"
    assert list(tokens) == wanted[0]
