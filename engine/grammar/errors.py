from engine.errors import OutriderError


class UnenforceableError(OutriderError):
    """A constraint cannot be enforced as it is written. The message says why, and the catcher names the field."""
