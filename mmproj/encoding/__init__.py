"""The front end: where a checkpoint, its graphs, the runtime, media and prompts meet."""
