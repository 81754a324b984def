"""What a browser sees, with the real routes and an API key."""

from unittest.mock import AsyncMock

import pytest
from starlette.testclient import TestClient

from engine.config import EngineConfig
from engine.errors import ConfigError
from raydeploy.api.dialects.planner import Planner
from raydeploy.api.http.key import digest_of
from raydeploy.api.http.routes import Routes
from raydeploy.api.metrics.traffic import Traffic
from raydeploy.settings import ServeConfig

PAGE = "https://chat.example.com"
ALLOWED = "access-control-allow-origin"
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-stainless-os"}


@pytest.fixture(scope="module")
def browser(tiny_model):
    config = EngineConfig(model=str(tiny_model))
    planner = Planner(config, ServeConfig())

    def on_page(origin, allowed):
        routes = Routes(config, ServeConfig(allowed_origins=allowed), planner, AsyncMock(traffic=Traffic("api")), None)
        return TestClient(routes.app(digest_of("sesame")), headers={"Origin": origin})

    return on_page


@pytest.mark.parametrize(("allowed", "answer"), [(("http://localhost:3000", PAGE), PAGE), (("*",), "*")])
def test_a_preflight_needs_no_key_and_the_request_does(browser, allowed, answer):
    http = browser(PAGE, allowed)
    preflight = http.options("/tokenize", headers=PREFLIGHT)
    assert (preflight.status_code, preflight.headers[ALLOWED]) == (200, answer)
    assert preflight.headers["access-control-allow-headers"] == PREFLIGHT["Access-Control-Request-Headers"]
    for key, status in (("sesame", 200), ("wrong", 401)):
        reply = http.post("/tokenize", json={"prompt": "Hi"}, headers={"Authorization": f"Bearer {key}"})
        assert (reply.status_code, reply.headers[ALLOWED]) == (status, answer)


@pytest.mark.parametrize("allowed", [(), ("https://other.example.com",)], ids=["by default", "another origin"])
def test_a_page_that_is_not_listed_is_not_allowed(browser, allowed):
    http = browser(PAGE, allowed)
    assert ALLOWED not in http.options("/tokenize", headers=PREFLIGHT).headers
    assert ALLOWED not in http.get("/v1/models", headers={"Authorization": "Bearer sesame"}).headers


def test_an_origin_is_read_as_a_browser_sends_it():
    given = ("HTTPS://Chat.Example.com/", "https://a.example:443", "http://[::1]:3000", "vscode-webview://abc")
    expected = (PAGE, "https://a.example", "http://[::1]:3000", "vscode-webview://abc")
    assert ServeConfig(allowed_origins=given).allowed_origins == expected


@pytest.mark.parametrize("origin", ["", "example.com", f"{PAGE}/app", "https://*.example.com", f"{PAGE},{PAGE}"])
def test_an_origin_that_could_never_match_is_refused(origin):
    with pytest.raises(ConfigError, match="--allowed-origins"):
        ServeConfig(allowed_origins=(origin,))
