"""How long an ordinary schema waits for its grammar, and how long a costly one waits for its refusal.

python -m benchmarks.grammars
"""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from engine import EngineConfig
from engine.checkpoints.hub import resolve
from engine.errors import RequestError
from engine.grammar.vocabulary import Vocabulary, serialize_tokenizer
from engine.text import Tokenizer
from engine.text.grammar import Constraint, Grammars, write_grammar
from engine.text.reasoning import Thinking

RUNS = 100
BACKLOG = 6


def ordinary(name: str) -> Constraint:
    fields = [{"type": "string"}, {"type": "integer", "minimum": 0}, {"enum": ["a", "b"]}, {"type": "array"}]
    properties = {f"{name}_{number}": fields[number % len(fields)] for number in range(12)}
    return Constraint("schema", schema={"type": "object", "properties": properties, "required": list(properties)})


def report(what: str, build: Callable[[Constraint], Any], name: str) -> None:
    milliseconds = []
    for run in range(RUNS):
        constraint = ordinary(f"{name}{run}")
        start = time.perf_counter()
        build(constraint)
        milliseconds.append((time.perf_counter() - start) * 1000)
    print(f"{what:<44} median {statistics.median(milliseconds):6.2f} ms, most {max(milliseconds):7.2f} ms")


def seconds_to_refuse(grammars: Grammars, variant: int) -> float:
    schema = {"type": "object", "patternProperties": {f"^{number}x{variant}": {} for number in range(2000)}}
    start = time.perf_counter()
    try:
        grammars.build(Constraint("schema", schema=schema))
    except RequestError:
        return time.perf_counter() - start
    raise RuntimeError("the costly schema was served")


def main() -> None:
    tokenizer = Tokenizer(resolve(EngineConfig().model, weights=False))
    vocabulary = Vocabulary(serialize_tokenizer(tokenizer.hf), [tokenizer.hf.eos_token_id])
    grammars = Grammars(tokenizer)
    report("a new schema, without the sandbox", lambda each: write_grammar(each, None, Thinking.NEVER, vocabulary), "a")
    report("a new schema", grammars.build, "a")
    report("a schema seen before", grammars.build, "a")
    with ThreadPoolExecutor(BACKLOG) as threads:
        refusals = [threads.submit(seconds_to_refuse, grammars, variant) for variant in range(BACKLOG)]
        report(f"a new schema, beside {BACKLOG} costly ones", grammars.build, "b")
        print(f"the last costly schema was refused after {max(each.result() for each in refusals):.1f} s")


if __name__ == "__main__":
    main()
