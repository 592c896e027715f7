"""Every failure that Auricle reports. A message is one sentence that is safe to show to a client."""


class AuricleError(Exception):
    """The base of all errors that Auricle raises on purpose."""


class SetupError(AuricleError):
    """The model or the options cannot be started: a wrong name, an unsupported config, too little memory."""


class InvalidRequest(AuricleError, ValueError):
    """The request can never succeed as it is. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class BadAudio(InvalidRequest):
    """The bytes hold no audio that can be decoded."""


class TooLarge(InvalidRequest):
    """A file or a body has more bytes than its limit."""


class Overloaded(AuricleError):
    """The plan has no room now; the same request can succeed later."""


class EngineError(AuricleError):
    """The engine failed while it ran this request."""
