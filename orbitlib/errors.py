"""Errors that are shown to users as one line: the file or setting, the cause and the remedy."""


class OrbitError(Exception):
    """A run failed for a known reason. The command exits with status 1."""


class InputError(OrbitError, ValueError):
    """A setting or an input cannot be used. The command exits with status 2."""


class CheckFailed(OrbitError):
    """The work was done, and its results did not pass. The command exits with status 3."""


class UnusableImage(InputError):
    """The message is the reason, as `rejects` records it."""


class DamagedFile(OrbitError):
    """A file of a store is missing, or is not as it was written."""

    def __init__(self, message: str, file: object = None) -> None:
        super().__init__(message)
        self.file = file


def first_line(error: BaseException) -> str:
    """Of another library's error, to name the cause in one of ours."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
