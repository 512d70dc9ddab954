"""A request's id follows it into the handlers, and into whatever they publish."""

from contextvars import ContextVar
from uuid import uuid4

from recado.integrations.django import bus

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)
bus.carry(request_id)


def middleware(get_response):
    def respond(request):
        token = request_id.set(request.headers.get("X-Request-Id") or uuid4().hex)
        try:
            return get_response(request)
        finally:
            request_id.reset(token)

    return respond
