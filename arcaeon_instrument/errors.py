"""Every error that this package raises on purpose. Each message says what to do next."""


class ArcaeonError(Exception):
    """The base class of every error in this module."""


class InvalidInputError(ArcaeonError, ValueError):
    """An option, a name or a record was refused. Nothing was written."""


class InvalidTypeError(InvalidInputError, TypeError):
    """A value was refused because it has the wrong type. Nothing was written."""


class RecordingError(ArcaeonError):
    """A call could not be recorded, so its tool did not run."""


class DeniedError(ArcaeonError):
    """The policy does not allow a call, so its tool did not run."""

    def __init__(self, message: str, rule: str | None = None) -> None:
        # An adapter may add its framework's error as a second base class, whose constructor differs.
        Exception.__init__(self, message)
        self.message, self.rule = message, rule

    def __reduce__(self) -> tuple[object, ...]:
        return DeniedError, (self.message, self.rule)


class LedgerWriteError(ArcaeonError, OSError):
    """An append failed. The ledger is as it was before."""


class StoreUnavailableError(ArcaeonError):
    """The database could not be used. That says nothing about the record in it."""


class UnverifiedLedgerError(ArcaeonError, ValueError):
    """A pin was asked for over a ledger that does not verify."""


class DamagedLedgerError(ArcaeonError):
    """A ledger no longer matches its checkpoints, so nothing was signed or proved over it."""


class WitnessError(ArcaeonError, OSError):
    """A witness could not be reached, or its answer could not be used."""


class WitnessRefusedError(ArcaeonError, ValueError):
    """A head contradicts what the witness saw before."""


class BucketError(WitnessError):
    """A bucket could not be reached, or it refused a request."""


class FetchError(ArcaeonError, OSError):
    """A URL could not be read whole."""
