"""`make install`: brings `.venv` to the versions in the lock file. It uses only the standard library."""

import argparse
import ast
import hashlib
import os
import re
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

LOCK_FILE = Path("requirements.lock")
METADATA_FILES = (Path("setup.cfg"), Path("pyproject.toml"))
SOURCE_DIRECTORIES = ("data_modules", "reid_lightning")
VENV_DIRECTORY = Path(".venv")
INTERPRETER_STAMP = VENV_DIRECTORY / ".interpreter"
REQUIREMENTS_STAMP = VENV_DIRECTORY / ".requirements"
SELECTED_PYTHON_FILE = VENV_DIRECTORY / ".selected-python"  # the Makefile reads it
VENV_PYTHON = VENV_DIRECTORY / "bin/python"

_UV_VARIABLES_BY_PIP_OPTION = {
    "index-url": ("UV_INDEX_URL",),
    "extra-index-url": ("UV_EXTRA_INDEX_URL",),
    "find-links": ("UV_FIND_LINKS",),
    "trusted-host": ("UV_INSECURE_HOST",),
    "cert": ("SSL_CERT_FILE",),
    "client-cert": ("SSL_CLIENT_CERT",),
    "proxy": ("HTTP_PROXY", "HTTPS_PROXY"),
}


def read_pip_options(python: Path) -> dict[str, str]:
    """The options of `pip install` from pip's configuration files and PIP_* variables."""
    listing = subprocess.check_output([python, "-m", "pip", "config", "list"], text=True)
    return {
        name: ast.literal_eval(value)
        for section in ("global", "install", ":env:")  # in increasing precedence
        for name, value in re.findall(rf"(?m)^{section}\.([\w-]+)=(.*)$", listing)
    }


def build_uv_environment(pip_options: Mapping[str, str], environment: Mapping[str, str]) -> dict[str, str]:
    """`environment` plus pip's index and TLS options, which uv does not read. Its UV_* values win."""
    # pip trusts the system's certificates, and searches all indexes for the pinned version.
    translated = {"UV_SYSTEM_CERTS": "true", "UV_INDEX_STRATEGY": "unsafe-best-match"}
    for option, variables in _UV_VARIABLES_BY_PIP_OPTION.items():
        if value := pip_options.get(option, "").strip():
            if option in ("extra-index-url", "find-links", "trusted-host"):
                value = ("," if option == "find-links" else " ").join(value.split())
            translated |= dict.fromkeys(variables, value)
    uv_overrides = {name: value for name, value in environment.items() if name.startswith("UV_")}
    return {**environment, **translated, **uv_overrides}


def install_requirements() -> None:
    """Install the locked versions and the project: with uv for speed, or else with pip."""
    pip_install = [VENV_PYTHON, "-m", "pip", "install", "--disable-pip-version-check", "--no-deps"]
    requirements = ["--requirement", LOCK_FILE, "--editable", "."]
    uv_install = [VENV_PYTHON, "-m", "uv", "pip", "install", "--no-deps", "--compile-bytecode"]
    pip_options = read_pip_options(VENV_PYTHON)
    if "no-index" not in pip_options:  # uv has no variable for it, and would contact PyPI
        try:
            uv_pins = re.findall(r"(?m)^uv==\S+", LOCK_FILE.read_text())
            subprocess.run([*pip_install, "--quiet", *uv_pins], check=True)
            environment = build_uv_environment(pip_options, os.environ)
            subprocess.run(
                [*uv_install, f"--python={VENV_PYTHON}", *requirements], check=True, env=environment
            )
            return
        except subprocess.CalledProcessError:
            # pip has options that are not translated, such as keyring authentication.
            print("Installing with uv failed. Retrying with pip.", file=sys.stderr, flush=True)
    subprocess.run([*pip_install, *requirements], check=True)


def create_venv(interpreter: Path) -> None:
    """Create an empty virtual environment, replacing any existing one."""
    directory = VENV_DIRECTORY.resolve()  # .venv may be a symlink to a larger disk
    if directory.exists() and not (directory / "pyvenv.cfg").exists() and any(directory.iterdir()):
        sys.exit(f"error: {directory} is not a virtual environment. Move or delete it, and run make again.")
    print(f"Creating {VENV_DIRECTORY} with {interpreter} (Python {sys.version.split()[0]}).", flush=True)
    subprocess.run([interpreter, "-m", "venv", "--clear", directory], check=True)


def matches_stamp(stamp_file: Path, expected: str) -> bool:
    return stamp_file.is_file() and stamp_file.read_text() == expected


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--remember", action="store_true", help="make this interpreter the default for .venv")
    options = parser.parse_args()
    # Not sys.executable, which may be inside the environment that is about to be replaced.
    interpreter = Path(sys._base_executable).resolve()
    # Scripts in .venv/bin contain absolute paths, so a moved checkout needs a new environment too.
    identity = f"{interpreter}\n{sys.implementation.cache_tag}\n{Path.cwd()}\n"
    if not (VENV_PYTHON.exists() and matches_stamp(INTERPRETER_STAMP, identity)):
        create_venv(interpreter)
        INTERPRETER_STAMP.write_text(identity)
    if options.remember and not matches_stamp(SELECTED_PYTHON_FILE, str(interpreter)):
        SELECTED_PYTHON_FILE.write_text(str(interpreter))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in (LOCK_FILE, *METADATA_FILES))).hexdigest()
    if not matches_stamp(REQUIREMENTS_STAMP, digest):
        REQUIREMENTS_STAMP.unlink(missing_ok=True)
        install_requirements()
        subprocess.run([VENV_PYTHON, "-m", "compileall", "-q", *SOURCE_DIRECTORIES], check=False)
        REQUIREMENTS_STAMP.write_text(digest)


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(f"error: `{' '.join(map(str, error.cmd))}` failed. Fix the error above, and run make again.")
    except KeyboardInterrupt:
        sys.exit(130)
