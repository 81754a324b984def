"""OpenAI's error body, which every route uses except Anthropic's."""

from msgspec import Struct

from raydeploy.api.dialects.errors import Problem


class ErrorDetails(Struct):
    message: str
    type: str
    param: str | None
    code: str | None


class Failure(Struct):
    error: ErrorDetails


def error_body(problem: Problem) -> Failure:
    if problem.status == 429:
        kind = "rate_limit_error"
    elif problem.status >= 500:
        kind = "server_error"
    else:
        kind = "invalid_request_error"
    return Failure(ErrorDetails(problem.message, kind, problem.param, problem.code))
