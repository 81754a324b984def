"""Structured output: schemas, regexes and GBNF become llguidance grammars, whose cost is bounded.

`limits` gives every bound. `sandbox` and `forkserver` compile a client's grammar in another process. `schema`,
`numeric`, `regex` and `gbnf` make sure that what llguidance enforces is what the client asked for.
"""
