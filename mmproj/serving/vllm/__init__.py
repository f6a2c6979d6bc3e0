"""vLLM with no tower in it. Prompts go as finished ids, and its encoder cache is filled by a connector."""
