"""What someone gets who installs Outrider and has no checkout."""

import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from raydeploy import cli
from tests.raydeploy import processes
from tests.raydeploy.processes import ROOT, Server

VERSION = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]

# Every process of the environment runs this as it starts, and so notes where it found each of our modules.
_WITNESS = """
import os, sys

class Witness:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if path and name.partition(".")[0] in ("engine", "raydeploy"):
            with open(os.path.join(sys.prefix, "imports", str(os.getpid())), "a") as notes:
                print(*path, sep="\\n", file=notes)

sys.meta_path.insert(0, Witness)
"""


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout
    return done.stdout


def test_version_is_the_packages(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--version"])
    assert capsys.readouterr().out == f"outrider {VERSION}\n"


def test_every_example_in_the_help_is_a_valid_command(capsys, monkeypatch):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--help"])
    examples = re.findall(r"^ +outrider (.+)$", capsys.readouterr().out, re.MULTILINE)
    assert {example.split()[0] for example in examples} == {"serve", "chat", "batch", "train-draft", "bench"}
    for command in ("_serve", "_chat", "_batch", "_train_draft", "_bench_serve"):
        monkeypatch.setattr(cli, command, lambda *settings: None)
    assert [cli.main(shlex.split(example)) for example in examples] == [0] * len(examples)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A repository of one commit, which holds the working tree as git would take it."""
    if not shutil.which("git") or not (ROOT / ".git").exists():
        pytest.skip("needs git, and a clone")
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    run("git", "init", cwd=folder)
    run("git", "add", "--all", cwd=folder)
    run("git", "-c", "user.name=test", "-c", "user.email=", "commit", "--no-gpg-sign", "-m", "Copy", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", repository, cwd=folder)
    (built,) = folder.glob("*.whl")
    return built


@pytest.fixture
def git_url(repository):
    return f"git+{repository.as_uri()}"


@pytest.mark.slow
def test_the_wheel_holds_both_packages_whole_and_the_licence(wheel, repository):
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
        info = f"outrider-{VERSION}.dist-info/"
        assert "License-Expression: Apache-2.0" in archive.read(info + "METADATA").decode()
        assert archive.read(info + "licenses/LICENSE") == (ROOT / "LICENSE").read_bytes()
    source = run("git", "ls-files", "engine", "raydeploy", cwd=repository).split()
    assert {name for name in names if not name.startswith(info)} == set(source)
    drafts = {f"engine/drafts/bundled/{method}/model.safetensors" for method in ("eagle3", "dflash")}
    assert names >= drafts | {"engine/kernels/tilings.json"}


@pytest.mark.slow
@pytest.mark.parametrize(("source", "flags"), [("wheel", []), ("git_url", ["--speculative-algorithm", "eagle3"])])
def test_an_installed_copy_chats_with_its_bundled_draft(source, flags, request, tmp_path, monkeypatch):
    prefix = tmp_path / "environment"
    venv.create(prefix, symlinks=True)
    python = prefix / "bin" / "python"
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(prefix)}))
    # A bare path lends this environment's packages but not its .pth files, so the checkout stays out of reach.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib") + "\n")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    install = (python, "-m", "pip", "install", "--no-deps", "--ignore-installed")
    run(*install, request.getfixturevalue(source), cwd=tmp_path)
    (prefix / "imports").mkdir()
    (packages / "witness.py").write_text(_WITNESS)
    (packages / "witness.pth").write_text("import witness\n")
    assert run(prefix / "bin" / "outrider", "--version", cwd=tmp_path) == f"outrider {VERSION}\n"

    # `Server` runs `python -m MODULE ...` in the checkout. Have it run the installed command, somewhere else.
    launcher = tmp_path / "launcher"
    launcher.write_text(f'#!/bin/sh\nshift 2\nexec {shlex.quote(str(prefix))}/bin/outrider "$@"\n')
    launcher.chmod(0o700)
    monkeypatch.setattr(processes, "sys", SimpleNamespace(executable=launcher))
    monkeypatch.setattr(processes, "ROOT", tmp_path)
    with Server(*flags, "--no-speculative-adaptive") as server:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        with server.ready().openai() as client:
            reply = client.chat.completions.create(model="default", messages=messages, temperature=0, max_tokens=32)
        assert "Paris" in reply.choices[0].message.content
        assert reply.usage.completion_tokens_details.accepted_prediction_tokens > 0
        (shard,) = server.engine()["shards"]
        server.process.terminate()
        assert server.wait() == 0

    found_in = {int(notes.name): notes.read_text().splitlines() for notes in (prefix / "imports").iterdir()}
    assert {server.process.pid, shard["pid"]} < set(found_in)
    folders = {Path(folder) for each in found_in.values() for folder in each}
    assert [folder for folder in folders if not folder.is_relative_to(packages)] == []
