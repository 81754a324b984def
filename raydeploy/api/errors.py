"""Every failure as a status code and a body in OpenAI's error shape."""

import logging
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from engine.errors import QueueFullError, RequestError
from raydeploy.cluster.supervisor import EngineDownError

logger = logging.getLogger("ray.serve")


class UnknownModelError(RequestError):
    pass


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(body), status, headers, media_type="application/json")


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    message, kind, code = str(error), "invalid_request_error", None
    match error:
        case UnknownModelError():
            status, code = 404, "model_not_found"
        case RequestError():
            status = 400
        case HTTPException():
            status, message = error.status_code, error.detail
        case ClientDisconnect():
            status, message = 499, "the client left"
        case QueueFullError():
            status, kind, code = 429, "rate_limit_error", "queue_full"
        case EngineDownError():
            status, kind, code = 503, "server_error", "engine_unavailable"
        case _:
            logger.error("a request failed", exc_info=error)
            status, kind, message = 500, "server_error", "internal error; the API replica's log has the cause"
    return status, {"error": {"message": message, "type": kind, "param": getattr(error, "param", None), "code": code}}


def error_response(error: Exception) -> Response:
    status, body = describe(error)
    headers = {"Retry-After": "1"} if status in (429, 503) else getattr(error, "headers", None)
    return json_response(body, status, headers)
