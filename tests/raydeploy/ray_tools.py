"""Runs the `ray` or `serve` command of this interpreter, wherever its scripts are installed."""

import sys
from importlib.metadata import entry_points

if __name__ == "__main__":
    del sys.argv[0]
    sys.exit(entry_points(group="console_scripts")[sys.argv[0]].load()())
