"""The exceptions that are reported to the user as one message, without a traceback."""


class InputError(ValueError):
    """The data or the configuration is invalid, and the user can fix it. Exit status 2."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field
        """The name of the invalid row field, if the error concerns one."""


class RunError(RuntimeError):
    """Execution failed for a known reason. Exit status 1."""


class WorkerLostError(RunError):
    """A worker or its peer died, or a transient fault occurred, so a restart may succeed."""


class DeviceMemoryError(RunError):
    """A GPU ran out of memory, which a smaller batch may avoid."""
