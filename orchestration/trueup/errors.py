"""Errors, classed by who can mend them."""


class TrueupError(Exception):
    """A person has to act. The message names the cause and the mend."""


class TransientError(TrueupError):
    """A server went away or a lock was lost. Starting again from the ledger mends it."""


class StoppedError(TransientError):
    """Work was told to stop early. It resumes from the ledger."""
