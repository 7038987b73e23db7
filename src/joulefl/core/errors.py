"""The errors that users see. The CLI prints their message, with no traceback."""


class JouleflError(Exception):
    """A run failed while it was working (exit status 1)."""

    exit_status = 1


class InputError(JouleflError, ValueError):
    """The user's scenario, file or option cannot be used (exit status 2)."""

    exit_status = 2


class PayloadError(InputError):
    """Bytes that are not a valid payload, or a message that lacks what it must hold."""
