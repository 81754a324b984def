"""Decides which requests run in each step and which KV pages they hold. It runs on the host and has no tensors."""

from engine.scheduler.scheduler import Scheduler

__all__ = ["Scheduler"]
