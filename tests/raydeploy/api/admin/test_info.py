"""SGLang's routes on a server that has no admin key."""

import pytest

from tests.raydeploy.asking import ENDLESS, post
from tests.raydeploy.processes import send_without_reading, wait_for


def test_the_model_and_the_server_are_described_in_sglangs_fields(server, served_model):
    expected = {"served_model_name": "tiny", "is_generation": True, "weight_version": "default"}
    expected |= {"model_path": str(served_model), "tokenizer_path": str(served_model)}
    assert server.http.get("/model_info").json() == server.http.get("/get_model_info").json() == expected

    post(server, "/v1/completions", **ENDLESS | {"max_tokens": 200})
    info = server.http.get("/get_server_info").json()
    assert (info["model_path"], info["max_running_requests"], info["tp_size"]) == (str(served_model), 64, 1)
    (state,) = info["internal_states"]
    assert 1 <= state["avg_spec_accept_length"] <= 5


def test_the_health_probe_generates_a_token(server):
    def probe_ran():
        steps = server.wait_until_idle()["steps"]
        assert server.http.get("/health_generate").raise_for_status().content == b""
        return server.stats()["steps"] > steps

    wait_for(probe_ran)  # a token of an earlier test may still count


def test_a_flush_is_refused_under_load_and_then_empties_the_cache(server):
    def cached_tokens():
        reply = post(server, "/generate", input_ids=[7] * 50, sampling_params={"max_new_tokens": 1})
        return reply["meta_info"]["cached_tokens"]

    with send_without_reading(server.port, ENDLESS):
        busy = [{"dp_rank": 0, "num_running_reqs": 1, "num_waiting_reqs": 0}]
        wait_for(lambda: server.http.get("/v1/loads").json()["loads"] == busy)
        assert server.http.post("/flush_cache").status_code == 400
    cached_tokens()
    assert cached_tokens() > 0
    assert server.http.get("/flush_cache", params={"timeout": 60}).status_code == 200
    assert cached_tokens() == 0


@pytest.mark.parametrize("timeout", ["soon", "-1", "nan", "inf"])
def test_a_bad_flush_timeout_is_refused(server, timeout):
    response = server.http.post("/flush_cache", params={"timeout": timeout})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "timeout")


@pytest.mark.parametrize("route", ["/pause_generation", "/continue_generation", "/update_weights_from_disk"])
def test_the_admin_routes_are_off(server, route):
    response = server.http.post(route, json={}, headers={"Authorization": "Bearer anything"})
    assert response.status_code == 403
    assert "--admin-api-key" in response.json()["error"]["message"]
