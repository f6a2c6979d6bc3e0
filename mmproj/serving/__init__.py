"""Front ends and LMs in separate processes: the encoder as a service, and vLLM without a tower."""
