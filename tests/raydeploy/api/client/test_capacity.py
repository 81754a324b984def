"""Admission limits follow the engines' reports."""

import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from engine.config import EngineConfig
from raydeploy.api.client import capacity


def engines(*slots):
    return [SimpleNamespace(report=SimpleNamespace(max_running_requests=each)) for each in slots]


def test_the_largest_engine_sets_the_capacity_and_an_outage_leaves_it_alone(monkeypatch):
    monkeypatch.setattr(capacity, "_REFRESH_S", 0)
    monkeypatch.setattr(capacity, "_RETRY_S", 0)
    client = AsyncMock()
    client.statuses.side_effect = [engines(), engines(20), engines(), engines(20, 30), engines(None), EOFError]
    applied = []
    with pytest.raises(EOFError):
        asyncio.run(capacity.follow_capacity(client, EngineConfig(max_queued_requests=4), applied.append))
    assert applied == [24, 34, 132]
