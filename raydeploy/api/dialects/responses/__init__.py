"""OpenAI's Responses API, without stored state: `POST /v1/responses`."""

from raydeploy.api.dialects.base import Dialect
from raydeploy.api.dialects.openai.errors import Failure, error_body
from raydeploy.api.dialects.responses.body import ResponsesBody
from raydeploy.api.dialects.responses.reply import ResponsesFormat
from raydeploy.api.dialects.responses.shapes import ResponseEvent, ResponseReply

__all__ = ["RESPONSES"]

RESPONSES = Dialect(
    name="responses",
    path="/v1/responses",
    summary="Reply to a list of items, as OpenAI's Responses API does",
    body=ResponsesBody,
    convert=ResponsesBody.to_request,
    format=ResponsesFormat,
    error_body=error_body,
    reply=ResponseReply,
    events=(ResponseEvent,),
    error=Failure,
    example={"input": "Why is the sky blue?", "max_output_tokens": 64},
)
