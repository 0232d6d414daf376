"""Builds custom operators in another process, caches them, and loads each once."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import paddle
from filelock import FileLock
from paddle.utils.cpp_extension import extension_utils

from optest.backends.paddle import registry
from optest.case.names import as_tuple
from optest.errors import DeclarationError

MAX_ERROR_LINES, MAX_ERROR_LINE_LENGTH = 20, 300  # of a compiler's output
INCLUDE = re.compile(rb'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)
COMMENT = re.compile(rb"//[^\n]*|/\*.*?\*/", re.DOTALL)
MACRO = re.compile(rb"^[ \t]*#[ \t]*define\b(?:.*\\\r?\n)*.*", re.MULTILINE)
OPERATOR = re.compile(rb"\bPD_BUILD_OP\s*\(\s*(\w+)\s*\)")
BUILD_VARIABLES = ("CC", "CFLAGS", "CXXFLAGS", "CPPFLAGS", "LDFLAGS", "PADDLE_CUDA_ARCH_LIST")
BUILDER = Path(__file__).with_name("custom_builder.py")
# The first line of a diagnostic. The linker's precedes any line that contains "error".
ERROR_LINE = re.compile(r"\berror\b|Error:|\bfatal\b|\bld(\.\w+)?: |undefined reference|nvlink")
_loaded: dict[str, Any] = {}
_directories: dict[str, Path] = {}
_lock = threading.Lock()


def load_operators(
    sources: Any,
    cxx_flags: Iterable[str],
    cuda_flags: Iterable[str],
    linker_flags: Iterable[str],
    include_paths: Any,
) -> Any:
    paths = _resolve_sources(sources)
    build_options = {
        "sources": list(map(str, paths)),
        "extra_cxx_cflags": list(as_tuple(cxx_flags)),
        "extra_cuda_cflags": list(as_tuple(cuda_flags)),
        "extra_ldflags": list(as_tuple(linker_flags)),
        "extra_include_paths": [str(Path(path).resolve()) for path in as_tuple(include_paths)],
    }
    nvcc_flags = build_options["extra_cuda_cflags"]
    if _needs_nvcc(build_options) and not any("-std" in flag for flag in nvcc_flags):
        nvcc_flags.append("-std=c++17")  # CUDA 13 rejects Paddle 2's default
    flags = build_options["extra_cxx_cflags"] + nvcc_flags
    flag_directories = [flag[2:] for flag in flags if flag.startswith("-I")]
    directories = build_options["extra_include_paths"] + flag_directories
    files = _read_sources_and_headers(paths, directories)
    name = _compute_cache_key(build_options, files.values())
    with _lock:
        if name not in _loaded:
            _require_unregistered(_find_operator_names(files.values()))  # before a useless build
            directory = _ensure_built(name, build_options)
            _require_unregistered(json.loads((directory / "operators.json").read_text()))
            _load_library(name, directory)
    return _loaded[name]


def _compute_cache_key(build_options: dict[str, list[str]], contents: Iterable[bytes]) -> str:
    toolchain = [paddle.__version__, paddle.version.commit, paddle.__file__, sys.version]
    toolchain += [_get_compiler(), *map(os.environ.get, BUILD_VARIABLES)]
    if _needs_nvcc(build_options):
        toolchain += _identify_cuda_toolkit()
    digest = hashlib.sha256(repr([build_options, toolchain, *contents]).encode())
    return f"optest_{digest.hexdigest()[:24]}"


def list_loading_steps() -> list[Callable[[], None]]:
    """List the calls that load, in another process, the libraries that this one has."""
    return [partial(_load_library, name, directory) for name, directory in _directories.items()]


def _load_library(name: str, directory: Path) -> None:
    if name not in _loaded:
        _loaded[name], _directories[name] = _import_library(name, directory), directory


def _needs_nvcc(build_options: dict[str, list[str]]) -> bool:
    return any(source.endswith(".cu") for source in build_options["sources"])


def _find_cuda_home() -> str:
    """Find the CUDA toolkit. Paddle's own result is wrong if `nvcc` is a symlink or a wrapper."""
    if configured_home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        return configured_home
    if not shutil.which("nvcc"):
        return "/usr/local/cuda"
    dry_run_output = subprocess.getoutput(f"nvcc --dryrun -E -x cu {os.devnull}")
    match = re.search(r"\bTOP=(.+)", dry_run_output)
    return os.path.realpath(match[1]) if match else str(extension_utils.find_cuda_home())


def _identify_cuda_toolkit() -> list[str]:
    """Return the path and the version of the `nvcc` that builds `.cu` sources."""
    nvcc = shutil.which("nvcc", path=os.path.join(_find_cuda_home(), "bin"))
    if not nvcc or not paddle.is_compiled_with_cuda():
        raise DeclarationError(
            ".cu sources need a CUDA build of Paddle, and nvcc on PATH or under CUDA_HOME"
        )
    return [os.path.realpath(nvcc), subprocess.check_output([nvcc, "--version"], text=True)]


def _resolve_sources(sources: Any) -> list[Path]:
    paths = [Path(source).resolve() for source in as_tuple(sources)]
    if not paths:
        raise DeclarationError("load_custom_op needs at least one source file")
    for path in paths:
        if not path.is_file():
            raise DeclarationError(f"no such source file: {path}")
    return paths


def _find_operator_names(texts: Iterable[bytes]) -> list[str]:
    """Find the operators' names, except those that a macro expansion produces."""
    stripped_texts = [MACRO.sub(b"", COMMENT.sub(b"", text)) for text in texts]
    return [name.decode() for text in stripped_texts for name in OPERATOR.findall(text)]


def _read_sources_and_headers(
    sources: Sequence[Path], directories: Sequence[str]
) -> dict[Path, bytes]:
    """Read the sources and their headers, since Paddle's own build misses an edited header."""
    files: dict[Path, bytes] = {}
    pending = list(sources)
    while pending:
        path = pending.pop()
        if path not in files:
            files[path] = path.read_bytes()
            for header in map(
                os.fsdecode, INCLUDE.findall(files[path].removeprefix(b"\xef\xbb\xbf"))
            ):
                candidates = (
                    Path(directory, header).resolve()
                    for directory in (str(path.parent), *directories)
                )
                pending += [candidate for candidate in candidates if candidate.is_file()]
    return files


def _get_compiler() -> str:
    return os.environ.get("CXX") or "g++"


def _require_unregistered(names: Iterable[str]) -> None:
    for name in names:
        if registry.is_registered(name):
            raise DeclarationError(
                f"an operator named {name!r} is already registered in this process, and Paddle "
                "cannot replace one: rename it, or load it in a new process"
            )


def _ensure_built(name: str, build_options: dict[str, list[str]]) -> Path:
    cache_home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    cache = Path(os.environ.get("OPTEST_CACHE") or Path(cache_home, "optest")).absolute()
    directory = cache / name
    if (directory / "operators.json").exists():
        return directory
    try:
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "lock").touch()
    except OSError as error:
        raise DeclarationError(
            f"cannot write to the cache {cache} ({error.strerror}): name another in OPTEST_CACHE"
        ) from None
    with FileLock(directory / "lock"):  # other workers wait, then find it built
        if not (directory / "operators.json").exists():
            _build_library(name, build_options, directory)
    return directory


def _build_library(name: str, build_options: dict[str, list[str]], directory: Path) -> None:
    if not shutil.which(shlex.split(_get_compiler())[0]):
        raise DeclarationError(
            f"no C++ compiler: install {_get_compiler()}, or name another in CXX"
        )
    # Paddle puts its build directory in a shell command, so the name must need no quoting.
    with tempfile.TemporaryDirectory() as build_directory:
        request = json.dumps({"name": name, "build_directory": build_directory, **build_options})
        command = [sys.executable, "-c", BUILDER.read_text(), request]
        environment = {"CC": _get_compiler(), **os.environ}  # older setuptools compile C++ with CC
        environment |= {"CUDA_HOME": _find_cuda_home()} if _needs_nvcc(build_options) else {}
        process = subprocess.run(
            command,
            capture_output=True,
            text=True,
            errors="replace",
            cwd=build_directory,
            env=environment,
        )
        if process.returncode:
            sources = ", ".join(build_options["sources"])
            raise DeclarationError(f"building {sources} failed:\n{_extract_error_lines(process)}")
        shutil.copy(Path(build_directory, name, f"{name}.so"), directory)
        shutil.copy(Path(build_directory, "operators.json"), directory / "pending")
    # Last, as this file marks the build as complete.
    (directory / "pending").replace(directory / "operators.json")


def _extract_error_lines(process: subprocess.CompletedProcess[str]) -> str:
    lines = (process.stdout + process.stderr).splitlines()
    first = next((i for i, line in enumerate(lines) if ERROR_LINE.search(line)), -MAX_ERROR_LINES)
    return "\n".join(line[:MAX_ERROR_LINE_LENGTH] for line in lines[first:][:MAX_ERROR_LINES])


def _import_library(name: str, directory: Path) -> Any:
    # Paddle writes a Python file beside the library, under a name that processes would share.
    with tempfile.TemporaryDirectory() as import_directory:
        Path(import_directory, f"{name}.so").symlink_to(directory / f"{name}.so")
        return extension_utils._import_module_from_library(name, import_directory)
