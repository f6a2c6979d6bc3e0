"""Every error that mmproj raises on purpose."""


class MmprojError(Exception):
    """The base of all the others."""


class ConfigError(MmprojError):
    """A model, setting, option or modality that is not supported."""


class CheckpointError(MmprojError):
    """A checkpoint that cannot be reached or read, or whose tensors do not fit its config."""


class MediaError(MmprojError):
    """An image, recording or video that cannot be read, or that the model cannot take."""


class PromptError(MmprojError):
    """Messages that make no prompt, or a prompt that an engine could not take faithfully."""


class StoreError(MmprojError):
    """A store that is damaged, in use, or made with another model or other settings."""


class ServiceError(MmprojError):
    """An encoder service or an LM engine that cannot be reached, is full, or refuses the request."""


class GraphError(MmprojError):
    """A graph that breaks an op's rule, or a call that does not match its graph."""


class NonFiniteError(MmprojError):
    """A result that holds inf or NaN."""
