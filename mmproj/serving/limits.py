"""What a service takes on."""

from dataclasses import dataclass, fields

from mmproj.errors import ConfigError

BODIES_HELD = 4
"""The bodies of all open requests together may take this many times `Limits.bytes`."""


@dataclass(frozen=True)
class Limits:
    """A request past one of these is refused at once."""

    bytes: int = 256 << 20
    """Of one request's body."""
    tokens: int = 65_536
    """Of one embedding."""
    queue: int = 256
    """Requests that are open at one time."""
    seconds: int = 60
    """For a client to send its request, and again to take the reply."""

    def __post_init__(self) -> None:
        for field in fields(self):
            if not getattr(self, field.name) > 0:
                raise ConfigError(f"the limit of {field.name} must be positive")
