"""The host side: which requests run in each step, and which pages they hold."""

from engine.scheduler.scheduler import Scheduler

__all__ = ["Scheduler"]
