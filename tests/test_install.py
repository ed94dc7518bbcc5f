"""`make install`, the lock file and the package metadata. No test contacts a package index."""

import configparser
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from data_modules.errors import InputError
from reid_lightning.cli import run
from scripts import install

ROOT = Path(__file__).parents[1]
BASE_PYTHON = Path(sys._base_executable).resolve()
MINOR_VERSION = sys.version_info.minor


def write_executable(path, body):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.mark.parametrize("python_version", ["3.12", "3.14", "3.15"])
def test_lock_satisfies_setup_cfg(python_version):
    def parse_requirements(text):
        environment = {"python_version": python_version, "python_full_version": f"{python_version}.0"}
        requirements = [Requirement(line) for line in re.findall(r"(?m)^\w.*", text)]
        return [item for item in requirements if not item.marker or item.marker.evaluate(environment)]

    lock_text, config = (ROOT / "requirements.lock").read_text(), configparser.ConfigParser()
    assert "://" not in lock_text
    locked = {item.name: str(item.specifier).removeprefix("==") for item in parse_requirements(lock_text)}
    config.read(ROOT / "setup.cfg")
    declared = "\n".join([config["options"]["install_requires"], *config["options.extras_require"].values()])
    for requirement in parse_requirements(declared):
        name = canonicalize_name(requirement.name)
        assert name in locked and locked[name] in requirement.specifier, f"Run `make lock` for {requirement}"
    assert ("onnxruntime" in locked) == (python_version != "3.15")


def test_wheel_contains_every_source_file(tmp_path):
    wheel_prefixes = {
        "data_modules": "",
        "reid_lightning": "",
        "experiments": "reid_lightning/",
        "sweeps": "reid_lightning/",
    }
    expected = set()
    for directory, prefix in wheel_prefixes.items():
        shutil.copytree(
            ROOT / directory, tmp_path / directory, ignore=shutil.ignore_patterns("__pycache__", ".*")
        )
        files = filter(Path.is_file, (tmp_path / directory).rglob("*"))
        expected |= {f"{prefix}{path.relative_to(tmp_path)}" for path in files}
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    script = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected


@pytest.mark.parametrize(
    "selection_condition",
    ["true", '[ "$(pwd -P)" = / ]', f'[ "$PYENV_VERSION" = 3.{MINOR_VERSION} ]'],
    ids=["selected", "selected_globally", "not_selected"],
)
def test_find_python_resolves_pyenv_shims(tmp_path, selection_condition):
    command = f"python3.{MINOR_VERSION}"
    write_executable(tmp_path / "broken", "echo 'pyenv: command not found' >&2; exit 127")
    write_executable(tmp_path / command, f'{selection_condition} && exec "{BASE_PYTHON}" "$@"')

    def find_python(minimum, maximum):
        arguments = [
            ROOT / "scripts/find-python.sh",
            str(minimum),
            str(maximum),
            "",
            "absent",
            "broken",
            command,
        ]
        result = subprocess.run(
            ["/bin/sh", *arguments], env={"PATH": tmp_path}, capture_output=True, text=True
        )
        return result.returncode, result.stdout + result.stderr

    assert find_python(12, 99) == (0, f"{BASE_PYTHON}\n")
    assert find_python(11, 11) == find_python(MINOR_VERSION + 1, 99) == (1, "")


def test_make_install_interpreter_precedence(tmp_path):
    for path in (*ROOT.glob("*.mk"), ROOT / "Makefile"):
        shutil.copy(path, tmp_path)
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")

    def add_interpreter(name):  # prints its path for the probe, and its name and options when it installs
        write_executable(tmp_path / "bin" / name, f'[ "$1" = -I ] && echo "$0" || echo "{name}" $2')

    def make_install(*arguments):
        command = [shutil.which("make"), "--silent", "install", *arguments]
        result = subprocess.run(
            command, cwd=tmp_path, env={"PATH": tmp_path / "bin"}, capture_output=True, text=True
        )
        return (result.stdout + result.stderr).strip()

    (tmp_path / "bin").mkdir()
    for tool in ("sh", "cat"):
        (tmp_path / "bin" / tool).symlink_to(shutil.which(tool))
    assert "needs Python 3.12 or later, and none is on the PATH" in make_install()
    for name in ("python3.15", "python3", "python3.14"):
        add_interpreter(name)
        assert make_install() == name
    add_interpreter("my python")
    assert make_install("PYTHON=my python") == "my python --remember"
    assert "PYTHON=absent is not" in make_install("PYTHON=absent")
    (tmp_path / ".venv").mkdir()
    (tmp_path / install.SELECTED_PYTHON_FILE).write_text(str(tmp_path / "bin/my python"))
    assert make_install() == "my python"


@pytest.fixture
def install_calls(tmp_path, monkeypatch):
    """An empty checkout as the working directory. The list gains an item for each package installation."""
    calls = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["install.py"])
    monkeypatch.setattr(install, "install_requirements", lambda: calls.append(True))
    for path in (install.LOCK_FILE, *install.METADATA_FILES):
        path.touch()
    Path(".venv").mkdir()
    return calls


def test_venv_is_rebuilt_for_another_interpreter_and_updated_for_another_lock(install_calls):
    stale_file = Path(".venv/.installed")  # the stamp of version 0.1.0
    stale_file.touch()
    Path(".venv/pyvenv.cfg").write_text("version = 3.11.7")
    install.main()
    assert not stale_file.exists() and Path(".venv/bin/pip").exists() and len(install_calls) == 1
    stale_file.touch()
    install.main()
    assert len(install_calls) == 1
    install.LOCK_FILE.write_text("numpy==3")
    install.main()
    assert stale_file.exists() and len(install_calls) == 2
    install.INTERPRETER_STAMP.write_text(
        install.INTERPRETER_STAMP.read_text().replace(str(BASE_PYTHON), "/other")
    )
    install.main()
    assert not stale_file.exists() and len(install_calls) == 3


def test_directory_that_is_not_a_venv_is_not_deleted(install_calls):
    Path(".venv/notes.txt").touch()
    with pytest.raises(SystemExit, match="not a virtual environment"):
        install.main()
    assert Path(".venv/notes.txt").exists() and not install_calls


def test_pip_options_are_translated_for_uv(tmp_path, monkeypatch):
    (tmp_path / "pip.conf").write_text(
        "[global]\nindex-url = file:///global\ncert = /global.pem\nfind-links =\n  /a\n  /b\n"
        "[install]\nindex-url = file:///install\nextra-index-url = file:///extra\n"
    )
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    monkeypatch.setenv("PIP_CERT", "/environment.pem")
    pip_options = install.read_pip_options(Path(sys.executable))
    environment = install.build_uv_environment(pip_options, {"UV_EXTRA_INDEX_URL": "file:///uv"})
    assert environment["UV_INDEX_URL"] == "file:///install"
    assert environment["UV_EXTRA_INDEX_URL"] == "file:///uv"
    assert environment["UV_FIND_LINKS"] == "/a,/b"
    assert environment["SSL_CERT_FILE"] == "/environment.pem"


@pytest.mark.parametrize(
    ("version_info", "expected"),
    [((3, 14), r"pip install 'reid-lightning\[onnx\]'"), ((3, 15), r"onnxruntime.*PYTHON=python3\.14")],
)
def test_export_names_the_missing_onnxruntime(tmp_path, monkeypatch, version_info, expected):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.setattr("reid_lightning.commands.export.sys", SimpleNamespace(version_info=version_info))
    with pytest.raises(InputError, match=expected):
        run(["export", "last.ckpt", "--out", str(tmp_path / "exported")])
