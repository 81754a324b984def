"""Gives every failure its HTTP status, and a body in the dialect of the route that was called."""

import logging
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Scope

from engine.errors import ContextLengthError, DeadlineError, QueueFullError, RequestError
from raydeploy.api.client.attempts import HarmfulRequestError
from raydeploy.api.dialects.errors import CONTEXT_LENGTH_EXCEEDED, Problem, UnknownModelError
from raydeploy.api.dialects.registry import dialect_for
from raydeploy.api.metrics.traffic import path_in_app
from raydeploy.cluster.supervisor import EngineDownError

logger = logging.getLogger("ray.serve")

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


class BodyTooLargeError(RequestError):
    pass


class WrongKeyError(RequestError):
    pass


class ForbiddenError(RequestError):
    pass


class ConflictError(RequestError):
    pass


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(body), status, headers, media_type="application/json")


def describe(error: Exception) -> Problem:
    message = str(error)
    match error:
        case ContextLengthError():
            return Problem(error, 400, _context_length_message(error), CONTEXT_LENGTH_EXCEEDED)
        case UnknownModelError():
            return Problem(error, 404, message, "model_not_found")
        case BodyTooLargeError():
            return Problem(error, 413, message)
        case WrongKeyError():
            return Problem(error, 401, message, "invalid_api_key")
        case ForbiddenError():
            return Problem(error, 403, message, "admin_key_required")
        case ConflictError():
            return Problem(error, 409, message, "operation_under_way")
        case RequestError():
            return Problem(error, 400, message)
        case HTTPException():
            return Problem(error, error.status_code, error.detail)
        case ClientDisconnect():
            return Problem(error, 499, "the client left")
        case QueueFullError():
            return Problem(error, 429, message, "queue_full")
        case DeadlineError():
            return Problem(error, 504, message, "timeout")
        case HarmfulRequestError():
            return Problem(error, 422, message, "request_fails_engines")
        case EngineDownError():
            return Problem(error, 503, message, "engine_unavailable")
        case _:
            logger.error("a request failed", exc_info=error)
            return Problem(error, 500, "internal error; the API replica's log has the cause")


def _context_length_message(error: ContextLengthError) -> str:
    """Most clients recognise this error by its words, so keep the opening of both sentences as it is.

    LangChain looks for the first, and Claude Code reads its two numbers to decide how much history to compact.
    LiteLLM looks for the second.
    """
    return (
        f"prompt is too long: {error.prompt_tokens} tokens > {error.context_length - 1} maximum. "
        f"This model's maximum context length is {error.context_length} tokens, and {error}; shorten it"
    )


def error_response(problem: Problem, scope: Scope) -> Response:
    body = dialect_for(path_in_app(scope)).error_body(problem)
    headers = dict(_HEADERS.get(problem.status, {}))
    if isinstance(problem.error, HTTPException):
        headers.update(problem.error.headers or {})
    return json_response(body, problem.status, headers)
