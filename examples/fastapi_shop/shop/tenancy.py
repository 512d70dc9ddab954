"""The tenant comes with the request, and follows its messages."""

from contextvars import ContextVar

tenant: ContextVar[str] = ContextVar("tenant")
