"""What one grammar may cost. docs/structured-output.md gives the same figures."""

# The size of the source. llguidance's time grows with the square of the first two.
MAX_SCHEMA_PARTS = 10_000
MAX_REGEX_CHARACTERS = 16_384
MAX_REFERENCE_LEVELS = 1024
"""llguidance follows references by recursion."""
MAX_OPTIONAL_PAIRS = 1_000_000
"""Over all of a grammar's regexes. `regex.Chain` says what these are, and why llguidance cannot bound them itself."""

# A compile in the sandbox.
COMPILE_TIERS = (0.1, 0.6, 3.0)
"""CPU seconds. A compile that passes one of these moves to the next tier, and is refused after the last."""
COMPILE_DEADLINE_SECONDS = 8.0
"""By the clock, which includes the wait for a turn."""
COMPILE_MEMORY_BYTES = 512 << 20
COMPILE_STACK_BYTES = 8 << 20

# A mask in the shard. llguidance counts these units of work, so the same request always fails at the same token.
MASK_LEXER_FUEL = 200_000
MASK_PARSER_ITEMS = 50_000
PARSER_ITEMS_PER_ROW = 2000
LEXER_STATES = 250_000

# Some work escapes llguidance's count, such as an ambiguous grammar's search for parses that it already has. So a
# request also has an allowance of CPU time, which each mask adds to. An ordinary mask takes about a millisecond.
MASK_SECONDS = 0.025
MASK_BURST_SECONDS = 0.5
"""The most that the allowance holds."""
REPLAY_SECONDS = 2.0
"""For a preempted or failed-over request to find its place in the grammar again."""

_ORDINARY_OPENING = '{"grammars": [{"name": "reply"'
_COSTLY_OPENING = '{"grammars": [{"name": "costly"'


def mark_costly(grammar: str) -> str:
    """Rename the start grammar, which tells every engine that the compile took more than the first tier."""
    return grammar.replace(_ORDINARY_OPENING, _COSTLY_OPENING, 1)


def is_costly(grammar: str) -> bool:
    return grammar.startswith(_COSTLY_OPENING)
