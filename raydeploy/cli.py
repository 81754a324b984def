"""The `outrider` command.

Each subcommand imports what it needs only when it runs. That keeps `--help` fast, and Ray must not be imported until
its environment variables are set.
"""

import argparse
import logging
import signal
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any, NoReturn

from engine.config import EngineConfig, Settings
from engine.errors import OutriderError
from raydeploy.batch.settings import BatchConfig
from raydeploy.bench.settings import LoadConfig, RoundsConfig
from raydeploy.launch import UsageError, add_flags, describe_layout, read_launch, spellings_of
from raydeploy.settings import (
    ADMIN_KEY_VARIABLE,
    API_KEY_VARIABLE,
    ApiConfig,
    ChatConfig,
    ListenConfig,
    PlanConfig,
    ServeConfig,
    pick,
    suggest,
    version,
)

_DESCRIPTION = """\
An OpenAI-compatible LLM server on Ray, built around speculative decoding.
It uses an NVIDIA GPU if there is one, and otherwise the CPU."""

_EXAMPLES = f"""\
examples:
  Serve a small model with its bundled draft, on 127.0.0.1:8000:
    outrider serve
  Chat with it from a second terminal, and see which tokens were drafted:
    outrider chat --show-drafts
  Serve another model with n-gram speculation, which needs no draft model:
    outrider serve Qwen/Qwen3-8B --speculative-algorithm ngram
  Train a draft for a model, then serve with it:
    outrider train-draft --model Qwen/Qwen3-8B --out my-draft
    outrider serve Qwen/Qwen3-8B --speculative-draft-model my-draft
  Answer a file of requests, resuming if an earlier run was stopped:
    outrider batch Qwen/Qwen3-8B --input requests.jsonl --output results.jsonl
  Measure a running server:
    outrider bench serve --concurrency 1,8,64

environment:
  {API_KEY_VARIABLE}        The key that `serve` requires, and `chat` and `bench` send.
  {ADMIN_KEY_VARIABLE}  The key that lets a client pause `serve` and update its weights.
  HF_TOKEN, HF_HOME       Your Hugging Face token, and where models are cached.

`outrider COMMAND --help` lists a command's flags."""

_PEERS_NOTE = "The flags of SGLang and vLLM are accepted too; docs/migrating.md says what each one does here."


@dataclass(frozen=True)
class _Command:
    name: str
    summary: str
    run: Callable[..., None]
    """Is called with one settings object for each group."""
    groups: dict[str, type[Settings]]
    """The settings classes, by the title that their flags have in `--help`."""

    @property
    def launches_engine(self) -> bool:
        """Such a command also takes a positional model, `--config` and the flags of SGLang and vLLM."""
        return EngineConfig in self.groups.values()


def _commands(argv: Sequence[str]) -> list[_Command]:
    engine: dict[str, type[Settings]] = {"model and engine": EngineConfig}
    training: dict[str, type[Settings]] = {}
    if argv and argv[0] == "train-draft":
        from engine.train import TrainConfig  # imports torch

        training["training"] = TrainConfig
    return [
        _Command(
            "serve",
            "Serve a model over HTTP until interrupted.",
            _serve,
            engine | {"deployment": ServeConfig, "where to serve": ListenConfig},
        ),
        _Command(
            "plan",
            "Show whether a model fits, and what each GPU would hold. Needs no GPU and no weights.",
            _plan,
            {"plan": PlanConfig, **engine, "deployment": ServeConfig, "where to serve": ListenConfig},
        ),
        _Command("chat", "Chat with a running server, and see its speed.", _chat, {"chat": ChatConfig}),
        _Command(
            "batch",
            "Answer a file of requests in OpenAI's batch format, without a server.",
            _batch,
            {"files": BatchConfig, **engine, "requests": ApiConfig},
        ),
        _Command("train-draft", "Train a draft model for a target model. Needs no data set.", _train_draft, training),
        _Command(
            "bench rounds",
            "Time an engine's decode rounds at several batch sizes.",
            _bench_rounds,
            engine | {"benchmark": RoundsConfig},
        ),
        _Command(
            "bench serve",
            "Measure any OpenAI-compatible server under a streaming load.",
            _bench_serve,
            {"benchmark": LoadConfig},
        ),
    ]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Print one line for each problem. argparse would also print the usage of every flag."""
        lines = "".join(f"error: {line}\n" for line in message.splitlines())
        self.exit(2, f"{lines}See `{self.prog} --help`.\n")


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    handler = logging.StreamHandler()
    logging.getLogger("engine").addHandler(handler)
    logging.getLogger("engine").setLevel(logging.INFO)
    try:
        command, settings = _parse(argv)
        command.run(*settings)
    except OutriderError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    finally:
        logging.getLogger("engine").removeHandler(handler)
    return 0


def _parse(argv: Sequence[str]) -> tuple[_Command, list[Any]]:
    """Exits after `--help`, `--version` or a command line that cannot be understood."""
    commands = _commands(argv)
    root, parsers = _build_parsers(commands)
    asks_for_help = "--help" in argv or "-h" in argv
    for command in commands:
        name = command.name.split()
        if command.launches_engine and list(argv[: len(name)]) == name and not asks_for_help:
            try:
                launch = read_launch(argv[len(name) :], list(command.groups.values()))
            except UsageError as error:
                parsers[command.name].error(str(error))
            for notice in launch.notices:
                print(f"note: {notice}", file=sys.stderr)
            return command, launch.settings

    args, unknown = root.parse_known_args(argv)
    command = args.command
    if unknown:
        word = unknown[0].partition("=")[0]
        known = [name for kind in command.groups.values() for field in fields(kind) for name in spellings_of(field)]
        parsers[command.name].error(f"unknown argument {word}{suggest(word, known)}")
    return command, [pick(kind, vars(args)) for kind in command.groups.values()]


def _build_parsers(commands: Sequence[_Command]) -> tuple[_Parser, dict[str, _Parser]]:
    """The parser of `outrider` itself, and that of each command by its name."""
    root = _Parser(
        prog="outrider",
        description=_DESCRIPTION,
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    root.add_argument("--version", action="version", version=f"outrider {version()}")
    top_level = root.add_subparsers(title="commands", required=True, metavar="COMMAND")
    benchmarks = None
    parsers = {}
    for command in commands:
        siblings = top_level
        if command.name.startswith("bench "):
            if benchmarks is None:
                bench = top_level.add_parser("bench", help="Benchmark an engine or a running server.")
                benchmarks = bench.add_subparsers(title="benchmarks", required=True, metavar="BENCHMARK")
            siblings = benchmarks
        last_word = command.name.split()[-1]
        parser = siblings.add_parser(last_word, help=command.summary, description=command.summary, allow_abbrev=False)
        _add_arguments(parser, command)
        parsers[command.name] = parser
    return root, parsers


def _add_arguments(parser: _Parser, command: _Command) -> None:
    parser.usage = "%(prog)s [flags]"
    if command.launches_engine:
        # Declared for `--help` alone, since `read_launch` parses these commands.
        parser.usage = "%(prog)s [MODEL] [flags]"
        parser.epilog = _PEERS_NOTE
        parser.add_argument("MODEL", nargs="?", help="The same as --model.")
        parser.add_argument("--config", metavar="FILE", help="A YAML file whose keys are flags. The command line wins.")
    for title, kind in command.groups.items():
        add_flags(parser, kind, title)
    parser.set_defaults(command=command)


def _serve(config: EngineConfig, deployment: ServeConfig, listen: ListenConfig) -> None:
    from raydeploy.foreground import serve_until_stopped

    print(describe_layout(config, deployment), flush=True)
    serve_until_stopped(config, deployment, listen)


def _plan(plan: PlanConfig, config: EngineConfig, deployment: ServeConfig, listen: ListenConfig) -> None:
    from raydeploy.plan import print_plan

    print_plan(config, deployment, plan)


def _chat(config: ChatConfig) -> None:
    from raydeploy.chat import chat

    chat(config)


def _batch(batch: BatchConfig, config: EngineConfig, api: ApiConfig) -> None:
    from raydeploy.batch.command import run_batch

    print(describe_layout(config, ServeConfig()), flush=True)
    run_batch(config, api, batch)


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
