"""Ray's `serve` command, wherever this interpreter's scripts are installed."""

from ray.serve.scripts import cli

if __name__ == "__main__":
    cli()
