"""Anthropic's Messages API: `POST /v1/messages` and `POST /v1/messages/count_tokens`."""

from raydeploy.api.dialects.anthropic.body import CountTokensBody, MessagesBody
from raydeploy.api.dialects.anthropic.reply import MessagesFormat, error_body
from raydeploy.api.dialects.anthropic.shapes import MessageEvent, MessageReply, MessagesFailure, TokenCount
from raydeploy.api.dialects.base import Dialect

__all__ = ["MESSAGES", "CountTokensBody", "TokenCount"]

MESSAGES = Dialect(
    name="messages",
    path="/v1/messages",
    summary="Reply to a conversation, as Anthropic does",
    body=MessagesBody,
    convert=MessagesBody.to_request,
    format=MessagesFormat,
    error_body=error_body,
    reply=MessageReply,
    events=(MessageEvent, MessagesFailure),
    error=MessagesFailure,
    example={"messages": [{"role": "user", "content": "Why is the sky blue?"}], "max_tokens": 64},
)
