"""Every failure as a status code and a body in OpenAI's error shape."""

import logging
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from engine.errors import DeadlineError, QueueFullError, RequestError
from raydeploy.api.client.attempts import HarmfulRequestError
from raydeploy.api.dialects.shapes import Failure, Problem
from raydeploy.cluster.supervisor import EngineDownError

logger = logging.getLogger("ray.serve")

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


class UnknownModelError(RequestError):
    pass


class BodyTooLargeError(RequestError):
    pass


class WrongKeyError(RequestError):
    pass


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(body), status, headers, media_type="application/json")


def describe(error: Exception) -> tuple[int, Failure]:
    message, kind, code = str(error), "invalid_request_error", None
    match error:
        case UnknownModelError():
            status, code = 404, "model_not_found"
        case BodyTooLargeError():
            status = 413
        case WrongKeyError():
            status, code = 401, "invalid_api_key"
        case RequestError():
            status = 400
        case HTTPException():
            status, message = error.status_code, error.detail
        case ClientDisconnect():
            status, message = 499, "the client left"
        case QueueFullError():
            status, kind, code = 429, "rate_limit_error", "queue_full"
        case DeadlineError():
            status, kind, code = 504, "server_error", "timeout"
        case HarmfulRequestError():
            status, code = 422, "request_fails_engines"
        case EngineDownError():
            status, kind, code = 503, "server_error", "engine_unavailable"
        case _:
            logger.error("a request failed", exc_info=error)
            status, kind, message = 500, "server_error", "internal error; the API replica's log has the cause"
    return status, Failure(Problem(message, kind, getattr(error, "param", None), code))


def error_response(error: Exception) -> Response:
    status, body = describe(error)
    return json_response(body, status, _HEADERS.get(status) or getattr(error, "headers", None))
