"""Ray's own tools, on a real cluster on this machine."""

import contextlib

import httpx
import yaml

from tests.raydeploy.processes import ROOT, Command, free_port

SHORT = {"prompt": "Once", "temperature": 0, "ignore_eos": True}


def serve_tool(*arguments, env):
    return Command(*arguments, module="tests.raydeploy.serve_tool", env=env)


def tiny_config(folder, model, args=None, port=None, **application):
    """configs/cpu.yaml with another model and port."""
    config = yaml.safe_load((ROOT / "configs" / "cpu.yaml").read_text())
    config["http_options"]["port"] = port = port or free_port()
    config["proxy_location"] = "HeadOnly"  # both nodes are this machine, which has the port once
    config["applications"][0]["args"] |= {"model": str(model), "max_total_tokens": 8192} | (args or {})
    config["applications"][0] |= application
    (folder / "serve.yaml").write_text(yaml.safe_dump(config))
    return folder / "serve.yaml", httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False)


def healthy(http):
    with contextlib.suppress(httpx.TransportError):
        return http.get("/health").status_code == 200


def deploy(cluster, path, environment):
    with serve_tool("deploy", "--address", cluster[1], path, env=environment) as command:
        assert command.wait() == 0


def status(cluster, environment):
    """The applications, as `serve status` gives them."""
    with serve_tool("status", "--address", cluster[1], env=environment) as command:
        assert command.wait() == 0
        return yaml.safe_load(command.output[command.output.index("proxies:") :])["applications"]
