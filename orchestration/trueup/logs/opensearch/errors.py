"""Failures, as OpenSearch reports them."""

from typing import Any

from trueup.errors import TransientError, TrueupError


class RefusedError(TrueupError):
    def __init__(self, status: int, kind: str, reason: str) -> None:
        super().__init__(reason)
        self.status, self.kind = status, kind


def failure(error: TrueupError) -> dict[str, Any]:
    status, kind = (503, "unavailable_exception") if isinstance(error, TransientError) else (400, "parsing_exception")
    status, kind = (error.status, error.kind) if isinstance(error, RefusedError) else (status, kind)
    cause = {"type": kind, "reason": str(error)}
    return {"error": {"root_cause": [cause], **cause}, "status": status}
