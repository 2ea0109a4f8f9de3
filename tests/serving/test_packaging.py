"""Installs run from any folder, and the import rule catches what it should."""

import os
import shutil
import site
import sys
import venv
from pathlib import Path

import pytest

from .harness import ANSWER, ONE_THREAD, PROMPT, run

ROOT = Path(__file__).parents[2]
SOURCES = ["latentserve", "kernels", "parallel", "models", "runtime", "launch"]


def check(*command, **options):
    result = run(*command, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def source(tmp_path):
    """A copy of the project, with its links."""
    copy = tmp_path / "source"
    for name in SOURCES:
        shutil.copytree(ROOT / name, copy / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    return copy


@pytest.mark.full
@pytest.mark.parametrize("way", ["wheel", "wheel from the sdist", "git URL"])
def test_an_install_runs_the_demo_from_another_folder(source, tmp_path, way):
    if way == "git URL":
        for step in (["init"], ["add", "."], ["-c", "user.name=a", "-c", "user.email=a@b", "commit", "-m", "Copy"]):
            check("git", *step, cwd=source)
        target = f"git+file://{source}"
    else:
        check(sys.executable, "-m", "build", *["--wheel"] * (way == "wheel"), "--outdir", tmp_path, source)
        [target] = tmp_path.glob("*.whl")
    home = tmp_path / "venv"
    venv.create(home)
    check(sys.executable, "-m", "pip", "--python", home / "bin/python", "install", "--no-deps", target)
    shutil.rmtree(source)
    [packages] = home.glob("lib/*/site-packages")
    assert [path.name for path in packages.iterdir() if path.suffix != ".dist-info"] == ["latentserve"]

    # The dependencies are borrowed. A path in a .pth file does not bring its editable installs along.
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    options = {"cwd": home / "bin", "env": os.environ | ONE_THREAD | {"PYTHONPATH": ""}}
    found = check(home / "bin/python", "-c", "import latentserve; print(latentserve.__file__)", **options)
    assert found.startswith(str(packages))
    assert ANSWER in check(home / "bin/latentserve", "demo", PROMPT, "--device", "cpu", **options)


@pytest.mark.parametrize(
    ("file", "imported"),
    [
        ("kernels/norm.py", "latentserve.parallel.layout"),
        ("kernels/norm.py", "latentserve.launch.options"),
        ("parallel/layout.py", "latentserve.models.loading.files"),
        ("models/files.py", "latentserve.runtime.settings"),
        ("runtime/settings.py", "latentserve.launch.options"),
        ("runtime/scheduler/pages.py", "latentserve.kernels.norm"),
        ("runtime/tokenizer/text.py", "transformers"),
        ("latentserve/protocol.py", "torch"),
    ],
)
def test_the_import_rule_catches(source, file, imported):
    with (source / file).open("a") as module:
        module.write(f"import {imported}\n")
    result = run(Path(sys.executable).with_name("lint-imports"), "--no-cache", cwd=source)
    assert result.returncode == 1 and "BROKEN" in result.stdout and imported in result.stdout, result.stdout
