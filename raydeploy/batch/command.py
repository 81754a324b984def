"""`outrider batch`: find the lines that still need an answer, and start an engine for them."""

import contextlib
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from engine.config import EngineConfig
from engine.text.settings import check_chat_settings
from raydeploy.api.dialects.planner import Planner
from raydeploy.batch.lines import Line, read_lines
from raydeploy.batch.results import ResultFile
from raydeploy.batch.settings import BatchConfig
from raydeploy.local_engine import Engine, run_with_engine
from raydeploy.settings import ApiConfig, ServeConfig

_NO_QUEUE_LIMIT = 2**31


def run_batch(config: EngineConfig, api: ApiConfig, batch: BatchConfig) -> None:
    input_path = Path(batch.input_file or "").expanduser()
    output_path = Path(batch.output_file or "").expanduser()
    lines = read_lines(input_path)
    with contextlib.closing(ResultFile(output_path)) as results:
        results.resume({line.id for line in lines}, api.model_names(config.model)[0], batch.retry_failed)
        remaining = [line for line in lines if line.id not in results.answered]
        if remaining:
            try:
                _answer(remaining, results, check_chat_settings(config), api)
            except (KeyboardInterrupt, Exception):
                if results.answered:
                    done = f"{len(results.answered)} of {len(lines)} lines"
                    print(f"Stopped after {done}. The same command resumes from {output_path}.", file=sys.stderr)
                raise
    succeeded = len(lines) - results.failed
    earlier = len(lines) - len(remaining)
    resumed = f" ({earlier} from an earlier run)" if earlier else ""
    print(f"{succeeded} succeeded and {results.failed} failed{resumed}. The results are in {output_path}.")


def _answer(lines: Sequence[Line], results: ResultFile, config: EngineConfig, api: ApiConfig) -> None:
    planner = Planner(config, ServeConfig(**asdict(api)))

    async def work(engine: Engine) -> None:
        from raydeploy.batch.runner import Runner  # imports Ray, which had to wait for its environment

        await Runner(config, planner, engine, results).run(lines)

    # The runner limits how many requests are open, so the engine need never refuse one for a full queue.
    engine_config = replace(config, max_queued_requests=_NO_QUEUE_LIMIT)
    run_with_engine(engine_config, work, in_process=config.tp_size == 1)
