"""The APIs that clients speak. Each dialect converts its body to a `NeutralRequest`, and writes its own replies.

Nothing here needs a running server: `Planner.prepare` gives the generations to run and the `Format` that writes them.
To add a dialect, define a `Dialect` (see `base.py`) and list it in `registry.py`.
"""
