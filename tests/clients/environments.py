"""Install each client from its lock file into a separate, cached environment."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

from kpatch.paths import get_cache_directory
from tests.support import run_uv

PROGRAMS = Path(__file__).with_name("programs")
MIN_NODE_MAJOR = 22  # The oldest version that the Node clients support.
NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
}


def install_client(client, directory):
    """Copy the client's program to `directory`. Return its command and environment variables."""
    source = PROGRAMS / client
    variables = {**NO_TELEMETRY, "HOME": str(directory), "PATH": os.defpath, "LANG": "C.UTF-8"}
    if (source / "main.py").exists():
        environment_directory = _get_cached_directory(
            client, (source / "requirements.txt").read_bytes(), _install_python
        )
        interpreter, suffix = environment_directory / "bin" / "python", ".py"
    else:
        environment_directory = _get_cached_directory(
            client, (source / "package-lock.json").read_bytes(), _install_node
        )
        (directory / "node_modules").symlink_to(environment_directory / "node_modules")
        interpreter, suffix = _find_node(), ".mjs"
        variables["PATH"] = f"{interpreter.parent}{os.pathsep}{os.defpath}"
    shutil.copy(source / f"main{suffix}", directory)
    shutil.copy(PROGRAMS / f"jobs{suffix}", directory)
    return [str(interpreter), f"main{suffix}"], variables


def _get_cached_directory(name, lock_content, install_packages):
    directory = get_cache_directory() / "clients" / name
    directory.parent.mkdir(parents=True, exist_ok=True)
    ready_marker, digest = directory / ".ready", hashlib.sha256(lock_content).hexdigest()
    with open(directory.parent / f".{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (ready_marker.exists() and ready_marker.read_text() == digest):
            shutil.rmtree(directory, ignore_errors=True)
            install_packages(PROGRAMS / name, directory)
            ready_marker.write_text(digest)
    return directory


def _install_python(source, directory):
    interpreter = sys.executable
    if (version_file := source / ".python-version").exists():
        version = version_file.read_text().strip()
        if sys.version_info < tuple(map(int, version.split("."))):
            interpreter = (
                _install_from_conda_forge("python", f"python={version}") / "bin" / "python"
            )
    run_uv("venv", "--python", interpreter, directory)
    run_uv("pip", "sync", "--python", directory / "bin" / "python", source / "requirements.txt")


def _install_node(source, directory):
    directory.mkdir()
    for name in ("package.json", "package-lock.json"):
        shutil.copy(source / name, directory)
    variables = {**os.environ, "PATH": f"{_find_node().parent}{os.pathsep}{os.environ['PATH']}"}
    command = ["npm", "ci", "--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier"]
    subprocess.run(command, cwd=directory, env=variables, check=True)


def _find_node():
    """Return the installed Node.js if it is new enough, and otherwise install conda-forge's."""
    if node_path := shutil.which("node"):
        version = subprocess.run([node_path, "--version"], capture_output=True, text=True).stdout
        if int(version.lstrip("v").partition(".")[0]) >= MIN_NODE_MAJOR:
            return Path(node_path)
    return _install_from_conda_forge("node", f"nodejs={MIN_NODE_MAJOR}") / "bin" / "node"


def _install_from_conda_forge(name, package):
    def install_packages(_, directory):
        assert shutil.which("micromamba"), f"Install {package} or later, or micromamba"
        command = ["micromamba", "create", "--quiet", "--yes", "--prefix", directory]
        subprocess.run([*command, "--channel", "conda-forge", package], check=True)

    return _get_cached_directory(name, package.partition("=")[2].encode(), install_packages)
