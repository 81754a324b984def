"""Which status a request is counted under when it does not end normally."""

import asyncio

import pytest

from raydeploy.api.metrics.traffic import CountResponses, Traffic


@pytest.mark.parametrize(
    ("started", "error", "status"),
    [
        pytest.param(False, asyncio.CancelledError, "499", id="the proxy cancels for a client that left"),
        pytest.param(True, asyncio.CancelledError, "200", id="the client left in the middle of a stream"),
        pytest.param(False, ZeroDivisionError, "500", id="the server failed"),
    ],
)
def test_an_interrupted_request_is_a_500_only_if_the_server_failed(started, error, status):
    async def app(scope, receive, send):
        if started:
            await send({"type": "http.response.start", "status": 200})
        raise error

    traffic = Traffic("api")
    counting = CountResponses(app, traffic, ["/generate"])
    with pytest.raises(error):
        asyncio.run(counting({"type": "http", "path": "/generate"}, None, asyncio.Queue().put))
    assert traffic.responses == {("/generate", status): 1}
