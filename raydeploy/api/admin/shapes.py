"""The bodies and replies of these routes, with SGLang's field names."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from raydeploy.api.dialects.fields import Body
from raydeploy.cluster.control import PauseMode


class PauseBody(Body, kw_only=True):
    may_be_empty = True

    mode: PauseMode = "abort"


class ContinueBody(Body, kw_only=True):
    may_be_empty = True
    ignored = frozenset({"torch_empty_cache"})


class UpdateBody(Body, kw_only=True):
    unsupported = {"is_async": (False,), "keep_pause": (False,)}  # noqa: RUF012
    ignored = frozenset({"flush_cache", "recapture_cuda_graph", "token_step", "torch_empty_cache"})

    model_path: Annotated[str, Meta(min_length=1, max_length=4096)]
    load_format: Literal["auto", "safetensors"] = "auto"
    abort_all_requests: bool = False
    weight_version: Annotated[str, Meta(max_length=256)] | None = None


class DraftBody(Body, kw_only=True):
    draft_path: Annotated[str, Meta(min_length=1, max_length=4096)]


class DraftResult(Struct):
    success: bool
    message: str


class Done(Struct):
    status: Literal["ok"]
    message: str


class UpdateResult(Struct):
    success: bool
    message: str
    num_paused_requests: int
    """How many choices were waiting for the update when it ended."""


class ModelInfo(Struct):
    model_path: str
    served_model_name: str
    tokenizer_path: str
    is_generation: bool
    weight_version: str


class Load(Struct):
    dp_rank: int
    num_running_reqs: int
    num_waiting_reqs: int


class Loads(Struct):
    loads: list[Load]
