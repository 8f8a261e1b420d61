"""The errors that ember reports. Each message gives the cause and the next step."""


class EmberError(Exception):
    """A failure that is shown without a traceback."""

    exit_code = 1


class LibraryError(EmberError):
    """A kernel library is missing, does not load, or was not built for this device."""


class KernelError(EmberError):
    """A kernel refused its indices or could not be launched."""


class InputError(EmberError, ValueError):
    """A tensor, model, prompt or option cannot be used."""

    exit_code = 2
