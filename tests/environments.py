"""Side environments, for outside programs whose pins clash with ours."""

import fcntl
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import version
from pathlib import Path

FOLDER = Path(__file__).parents[1] / ".environments"


def python_with(name, *requirements):
    """The interpreter of an environment that has `requirements` installed over this one's packages.

    They are arguments of `pip install`, so `--no-deps` may be among them. The environment is made on first use, and
    again when they change. It always shares our torch: requirements that need another are an error.
    """
    folder = FOLDER / name
    ours = sysconfig.get_path("purelib")
    python = folder / "bin" / "python"
    stamp = folder / "made-from.txt"
    torch = f"torch=={version('torch')}"
    recipe = "\n".join([sys.version, ours, torch, *requirements])
    FOLDER.mkdir(exist_ok=True)
    with (FOLDER / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not stamp.is_file() or stamp.read_text() != recipe:
            venv.create(folder, clear=True, symlinks=True)
            theirs = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
            # Unlike a bare path, addsitedir follows the .pth files in there too, and so finds an editable install.
            (theirs / "main-environment.pth").write_text(f"import site; site.addsitedir({ours!r})\n")
            install = [python, "-m", "pip", "install", "--disable-pip-version-check", torch, *requirements]
            done = subprocess.run(install, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
            if done.returncode:
                raise RuntimeError(f"pip could not install {' '.join(requirements)}:\n{done.stdout[-3000:]}")
            stamp.write_text(recipe)
    return python


def source_archive(name, release):
    """The path of a package's source distribution, for data files that an install leaves out."""
    folder = FOLDER / f"{name}-{release}"
    folder.mkdir(parents=True, exist_ok=True)
    with (FOLDER / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not any(folder.glob("*.tar.gz")):
            options = ["--no-deps", "--no-binary", name, "--dest", folder]
            subprocess.run([sys.executable, "-m", "pip", "download", *options, f"{name}=={release}"], check=True)
    return next(folder.glob("*.tar.gz"))
