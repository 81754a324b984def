"""`outrider serve`: check what can be checked early, deploy, say what is running, and clean up at the end."""

import contextlib
import importlib
import json
import logging
import os
import re
import shlex
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from engine.config import EngineConfig
from engine.errors import ConfigError, OutriderError
from engine.text.settings import check_chat_settings
from raydeploy.api.http.listener import claim_port, open_port
from raydeploy.checks import start_checks
from raydeploy.cluster.logs import Warnings
from raydeploy.embedded import Terminated, ignore_signals, interrupt_on_signals, private_ray, private_ray_environment
from raydeploy.imports import shared_bytecode
from raydeploy.settings import API_KEY_VARIABLE, ListenConfig, ServeConfig, find_admin_key, find_api_key, settle

APP_NAME = "outrider"
_DRAIN_POLL_S = 0.2


def serve_until_stopped(config: EngineConfig, deployment: ServeConfig, listen: ListenConfig) -> None:
    interrupt_on_signals()
    try:
        _serve(config, deployment, listen)
    except KeyboardInterrupt:
        _say("Stopped.")


def absolute_folders(config: EngineConfig) -> EngineConfig:
    """Ray's workers have another home directory, and may have another working directory."""
    folders: dict[str, Any] = {}
    for name in ("model", "speculative_draft_model_path"):
        if (value := getattr(config, name)) and os.path.isdir(folder := os.path.expanduser(value)):
            folders[name] = os.path.abspath(folder)
    if config.speculative_learn_dir is not None:  # which need not exist yet
        folders["speculative_learn_dir"] = os.path.abspath(os.path.expanduser(config.speculative_learn_dir))
    return replace(config, **folders)


def _serve(config: EngineConfig, deployment: ServeConfig, listen: ListenConfig) -> None:
    started = time.monotonic()
    names = deployment.model_names(config.model)
    deployment = replace(deployment, served_model_name=names)
    if deployment.generation_config not in ("auto", "none"):
        folder_name = os.path.abspath(os.path.expanduser(deployment.generation_config))
        deployment = replace(deployment, generation_config=folder_name)
    config = check_chat_settings(absolute_folders(config))
    key = find_api_key(listen.api_key)
    admin_key = find_admin_key(listen.admin_api_key)
    # Ray stores the replicas' arguments, so the keys must not be among them.
    listen = replace(listen, api_key=None, admin_api_key=None)
    if listen.address is None:
        open_port(listen).close()
    _say(f"Checking {names[0]}")

    warnings = None  # a cluster's logs are on its own nodes
    with contextlib.ExitStack() as stack:
        stack.enter_context(shared_bytecode())
        checks = stack.enter_context(start_checks(config, deployment))
        if listen.address is None:
            stack.enter_context(claim_port(listen))
            stack.enter_context(private_ray_environment())
            importlib.import_module("raydeploy.app")  # with Ray and Serve, while the checks import torch
            gpus = checks.wait_for_quick_ones()
            config, deployment = _choose_device(config, deployment, gpus)
            if config.device == "cuda" and not gpus:
                raise ConfigError("torch finds no GPU on this machine; use --device cpu")
            _say("Starting Ray")
            logs = stack.enter_context(private_ray(gpus))
            _say(f"Ray's logs are in {logs}")
            warnings = Warnings(logs)
        else:
            checks.wait_for_quick_ones()
            config, deployment = _choose_device(config, deployment, stack.enter_context(_cluster(listen.address)))
        # Ray must be imported after its environment is set.
        from raydeploy.cluster.placement import count_api_replicas, cpus_of, find_shortage, this_node

        if listen.address is None:
            count = count_api_replicas(config, deployment, cpus_of(this_node()))
            deployment = replace(deployment, min_api_replicas=count)
        if (shortage := find_shortage(config, deployment)) is not None:
            if listen.address is None:
                raise ConfigError(shortage)
            _say(f"Waiting for the cluster to grow: {shortage}")
        # Serve's proxy is needed only to reach replicas on other nodes, and to measure their load for the autoscaler.
        direct = listen.address is None and deployment.max_api_replicas in (None, deployment.min_api_replicas)
        _start_serve(listen, direct)
        chats = checks.wait_for_the_rest()
        _say(f"Loading the model on {config.device}")
        engines = _deploy(config, deployment, listen if direct else None, key, admin_key)
        _relay(warnings)
        _say(_describe(engines))
        example = _example(listen.url, chats, keyed=key is not None)
        _say(f"Ready in {time.monotonic() - started:.0f} s at {listen.url}. Try:\n\n{example}\n")
        try:
            _report_changes(warnings)
        except Terminated:
            if listen.address is None:
                _drain_api()
                _remove_application()
            raise


def _say(line: str) -> None:
    with contextlib.suppress(OSError):  # the terminal may be gone, and the cleaning up must go on
        print(line, flush=True)


def _relay(warnings: Warnings | None) -> None:
    for text in warnings.take() if warnings else ():
        _say(f"warning: {text}")


def _choose_device(config: EngineConfig, deployment: ServeConfig, gpus: float) -> tuple[EngineConfig, ServeConfig]:
    if config.device == "auto" and deployment.gpus_per_shard is None:
        config = replace(config, device="cuda" if gpus else "cpu")
    return settle(config, deployment)


@contextlib.contextmanager
def _cluster(address: str) -> Iterator[float]:
    """Join a running cluster and yield its number of GPUs. Afterwards, remove what was added to it."""
    import ray
    from ray import serve

    try:
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:
        raise ConfigError(f"cannot join the Ray cluster at {address}: {error}") from None
    interrupt_on_signals()
    try:
        before = serve.status()
        if APP_NAME in before.applications:
            raise ConfigError(f"the cluster at {address} already has an application named {APP_NAME}; delete it first")
        try:
            yield ray.cluster_resources().get("GPU", 0)
        finally:
            try:
                _drain_api()
            finally:  # the cluster outlives this command, so not even a second signal may skip this
                _remove_application()
            if not before.proxies and not serve.status().applications:
                serve.shutdown()
    finally:
        ignore_signals()
        ray.shutdown()


def _drain_api() -> None:
    """Refuse new requests and wait for the accepted ones. Another signal interrupts the wait.

    Serve would stop both deployments together, which leaves a request that is still uploading without an engine.
    """
    from raydeploy.api.rollout.drain import DRAIN_S

    _say("Stopping once the open requests have ended; signal again not to wait")
    deadline = time.monotonic() + DRAIN_S
    while any(_ask_api_replicas("drain")) and time.monotonic() < deadline:
        time.sleep(_DRAIN_POLL_S)


def _remove_application() -> None:
    """Abort the replies that are still open, so that Serve does not wait for them, and delete the application."""
    from ray import serve

    _ask_api_replicas("abort", None)
    with contextlib.suppress(TimeoutError):  # Serve goes on deleting it
        serve.delete(APP_NAME)


def _ask_api_replicas(method: str, *arguments: object) -> list[Any]:
    """The answers of the running API replicas. One that gives none has its exception in the list."""
    from ray import serve

    from raydeploy.api.client.gather import ANSWER_WAIT_S
    from raydeploy.api.rollout.state import API, has_running_replicas

    application = serve.status().applications.get(APP_NAME)
    if application is None or not has_running_replicas(application, API):
        return []
    try:
        calls = serve.get_deployment_handle(API, APP_NAME).broadcast(method, *arguments)
        return calls.results(timeout_s=ANSWER_WAIT_S, return_exceptions=True)
    except Exception as error:
        return [error]


def _start_serve(listen: ListenConfig, direct: bool) -> None:
    from ray import serve

    logging.getLogger("ray.serve").disabled = True
    try:
        serve.start(
            proxy_location="Disabled" if direct else None,
            http_options={"host": listen.host, "port": listen.port},
            logging_config={"enable_access_log": False},
        )
    except Exception as error:
        if listen.address is None and "bind" in str(error).lower():
            open_port(listen).close()
        raise OutriderError(f"the server could not start: {error}") from None


def _deploy(
    config: EngineConfig, deployment: ServeConfig, listen: ListenConfig | None, key: str | None, admin_key: str | None
) -> list[Any]:
    """With `listen`, the API replicas open that port themselves."""
    from ray import serve

    from raydeploy.app import bind

    try:
        api = serve.run(bind(config, deployment, listen, key, admin_key), name=APP_NAME)
    except Exception as error:
        app = serve.status().applications.get(APP_NAME)
        failed = [each.message for each in app.deployments.values() if "FAILED" in each.status] if app else []
        # Serve keeps only the text of a replica's traceback, which ends with the message meant for the user.
        for message in failed:
            if found := re.search(r".*\bengine\.errors\.ConfigError: (.+)", message, re.DOTALL):
                raise ConfigError(found[1].strip()) from None
        raise OutriderError("\n".join([f"the server could not start: {error}", *failed])) from None
    deadline = time.monotonic() + deployment.engine_timeout
    while not (engines := api.engines.remote().result()):  # none while one is restarting
        if time.monotonic() > deadline:
            raise OutriderError("the engine stopped as soon as it had started; Ray's logs have the cause")
        time.sleep(1)
    return engines


def _describe(engines: list[Any]) -> str:
    report = engines[0].report
    draft = "no draft" if report.algorithm == "none" else f"{report.algorithm} draft of length {report.draft_length}"
    count = "1 engine" if len(engines) == 1 else f"{len(engines)} engines"
    return (
        f"{count}: {report.device}, {report.dtype}, {draft}, context {report.context_length}, {report.pages} KV pages"
    )


def _example(url: str, chats: bool, keyed: bool) -> str:
    if chats:
        route = "chat/completions"
        body: dict[str, Any] = {"messages": [{"role": "user", "content": "Why is the sky blue?"}]}
    else:
        route = "completions"
        body = {"prompt": "The sky is blue because"}
    data = shlex.quote(json.dumps({"model": "default", **body, "max_tokens": 100}))
    key = f' -H "Authorization: Bearer ${API_KEY_VARIABLE}"' if keyed else ""
    return f"  curl {url}/v1/{route} -H 'Content-Type: application/json'{key} \\\n    -d {data}"


def _report_changes(warnings: Warnings | None) -> None:
    """Until interrupted, print the engines' warnings and each change of the application's status."""
    from ray import serve

    known = "RUNNING"
    while True:
        time.sleep(1)
        _relay(warnings)
        try:
            app = serve.status().applications.get(APP_NAME)
        except Exception as error:
            raise OutriderError(f"lost contact with Ray: {error}") from None
        if app is None:
            raise OutriderError(f"the application {APP_NAME} is no longer on the cluster")
        if app.status != known:
            known = app.status.value
            messages = [each.message.strip() for each in app.deployments.values() if each.message.strip()]
            _say(" ".join([f"The server is {known.lower()}.", *(each.splitlines()[-1] for each in messages)]))
