"""Lets web pages of the allowed origins call the API."""

from collections.abc import Sequence

from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware


def allow_origins(app: FastAPI, origins: Sequence[str]) -> None:
    """Call this after adding the key check, which puts it outside: a browser sends no key with a preflight request."""
    if origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],  # the official clients send headers of their own
            expose_headers=["Retry-After"],
        )
