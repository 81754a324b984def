"""The `outrider` command. Each subcommand imports what it needs late: Ray reads its environment when imported."""

import argparse
import logging
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from engine.config import EngineConfig, Settings
from engine.errors import OutriderError
from raydeploy.bench.settings import LoadConfig, RoundsConfig
from raydeploy.settings import (
    API_KEY_VARIABLE,
    ChatConfig,
    ListenConfig,
    ServeConfig,
    add_flags,
    pick,
    suggest,
    version,
)

_DESCRIPTION = """\
An OpenAI-compatible LLM server on Ray, built around speculative decoding.
It uses an NVIDIA GPU if there is one, else the CPU."""

_EXAMPLES = f"""\
examples:
  Serve a small model with its bundled draft, on 127.0.0.1:8000:
    outrider serve
  Chat with it from a second terminal, and see what the draft supplied:
    outrider chat --show-drafts
  Serve another model, with drafts that need no draft model:
    outrider serve --model Qwen/Qwen3-8B --speculative-algorithm ngram
  Train a draft for a model, then serve with it:
    outrider train-draft --model Qwen/Qwen3-8B --out my-draft
    outrider serve --model Qwen/Qwen3-8B --speculative-draft-model my-draft
  Measure a running server:
    outrider bench serve --concurrency 1,8,64

environment:
  {API_KEY_VARIABLE}   The key that `serve` requires, and `chat` and `bench` send.
  HF_TOKEN, HF_HOME  The model hub's token, and where models are cached.

`outrider COMMAND --help` lists a command's flags."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """One line, where argparse would print the usage of every flag."""
        self.exit(2, f"error: {message}\nSee `{self.prog} --help`.\n")


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    args, unknown = _parser(argv).parse_known_args(argv)
    if unknown:
        word = unknown[0].partition("=")[0]
        args.parser.error(f"unknown argument {word}{suggest(word, args.parser._option_string_actions)}")
    handler = logging.StreamHandler()
    logging.getLogger("engine").addHandler(handler)
    logging.getLogger("engine").setLevel(logging.INFO)
    try:
        args.run(*(pick(kind, vars(args)) for kind in args.kinds))
    except OutriderError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    finally:
        logging.getLogger("engine").removeHandler(handler)
    return 0


def _parser(argv: Sequence[str]) -> _Parser:
    parser = _Parser(
        prog="outrider",
        description=_DESCRIPTION,
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"outrider {version()}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    _add_command(
        commands,
        "serve",
        "Serve a model over OpenAI's API until interrupted.",
        _serve,
        {"model and engine": EngineConfig, "deployment": ServeConfig, "where to serve": ListenConfig},
    )
    _add_command(commands, "chat", "Chat with a running server, and see its speed.", _chat, {"chat": ChatConfig})
    training: dict[str, type[Settings]] = {}
    if argv and argv[0] == "train-draft":
        from engine.train import TrainConfig

        training["training"] = TrainConfig
    _add_command(commands, "train-draft", "Train a draft for a model, with no data set.", _train_draft, training)
    bench = commands.add_parser("bench", help="Time an engine's rounds, or put a load on a server.")
    benches = bench.add_subparsers(title="benchmarks", required=True, metavar="BENCHMARK")
    _add_command(
        benches,
        "rounds",
        "Time an engine's decode rounds at several batch sizes.",
        _bench_rounds,
        {"model and engine": EngineConfig, "benchmark": RoundsConfig},
    )
    _add_command(
        benches, "serve", "Put a streaming load on any OpenAI endpoint.", _bench_serve, {"benchmark": LoadConfig}
    )
    return parser


def _add_command(
    commands: argparse._SubParsersAction,
    name: str,
    summary: str,
    run: Callable[..., None],
    groups: dict[str, type[Settings]],
) -> None:
    """`run` is called with one settings object a group."""
    parser = commands.add_parser(name, help=summary, description=summary, usage="%(prog)s [flags]", allow_abbrev=False)
    for title, kind in groups.items():
        add_flags(parser, kind, title)
    parser.set_defaults(run=run, kinds=list(groups.values()), parser=parser)


def _serve(config: EngineConfig, deployment: ServeConfig, listen: ListenConfig) -> None:
    from raydeploy.foreground import serve_until_stopped

    serve_until_stopped(config, deployment, listen)


def _chat(config: ChatConfig) -> None:
    from raydeploy.chat import chat

    chat(config)


def _train_draft(config: Any) -> None:
    from engine.train.trainer import train_draft

    train_draft(config)


def _bench_rounds(config: EngineConfig, bench: RoundsConfig) -> None:
    from raydeploy.bench.rounds import bench_rounds

    bench_rounds(config, bench)


def _bench_serve(bench: LoadConfig) -> None:
    from raydeploy.bench.load import bench_load

    bench_load(bench)


if __name__ == "__main__":
    sys.exit(main())
