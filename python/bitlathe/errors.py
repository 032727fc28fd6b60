"""What bitlathe raises."""


class Error(Exception):
    """The base of all of bitlathe's errors."""


class InvalidValue(Error, ValueError):
    """A wrong shape, name or number."""


class InvalidType(Error, TypeError):
    """A wrong dtype or kind of object."""


class SystemFailure(Error, OSError):
    """A file, a driver, a device or its memory failed."""


class CompileError(Error, ValueError):
    """A mistake in a kernel's source."""


class SimulationError(Error, RuntimeError):
    """A fault that the simulator found in a running kernel."""
