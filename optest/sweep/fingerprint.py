"""Digests of everything on a host that determines a verdict, apart from the line itself."""

from __future__ import annotations

import hashlib
import json
import os
import re
import site
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from optest.execution.environment import describe_machine
from optest.sweep.jobs import Settings

Fingerprint = dict[str, str]  # a digest for each component, under the name that messages use

OPTION_NAMES = {"modules": "--module", "workers": "-n", "memory_gb": "--memory"}
OPTION_NAMES |= {"packages": "the set of packages that the lines name"}
VARIABLE_PREFIXES = (
    "OPTEST_", "FLAGS_", "PADDLE_", "CUSTOM_DEVICE_", "TORCH", "PYTORCH_", "ATEN_", "TRITON_",
    "JAX_", "XLA_", "TF_", "NPY_", "NUMBA_", "CUDA_", "CUBLAS", "CUDNN_", "NVIDIA_", "HIP_", "HSA_",
    "ROCM_", "ROCR_", "MIOPEN_", "XPU_", "ASCEND_", "OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_",
    "DNNL_", "ONEDNN_", "MALLOC_", "LD_", "DYLD_", "PYTHONPATH", "PYTHONHASHSEED", "PYTHONOPTIMIZE",
    "PYTHONWARNINGS",
)  # fmt: skip
IGNORED_VARIABLES = ("OPTEST_RESULTS", "_")
# A string literal in a source file or a binary, which may name an environment variable.
IDENTIFIER_LITERAL = re.compile(rb"""["'\0]([A-Za-z_]\w*)(?=["'\0])""")
CODE_SUFFIXES = (".py", ".so", ".dylib", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp")
MAX_HASHED_BYTES = 1 << 22  # a larger file is identified by its size and modification time
OPTEST_DIRECTORY = Path(__file__).parent.parent


def describe_loaded_code(module_names: Iterable[str]) -> dict[str, list[str]]:
    """List the code that this process has loaded. A worker calls it after its imports."""
    files = {_get_module_file(module) for module in list(sys.modules.values())}
    with suppress(OSError), open("/proc/self/maps", errors="surrogateescape") as maps:
        mappings = (line.rstrip("\n").split(maxsplit=5) for line in maps)
        files |= {fields[5] for fields in mappings if len(fields) == 6 and "x" in fields[1]}
    roots: list[str] = []
    for name in module_names:
        package = sys.modules.get(name.partition(".")[0])
        roots += getattr(package, "__path__", [os.path.dirname(_get_module_file(package))])
    return {
        "files": sorted(filter(os.path.isabs, files)),
        "module_directories": sorted(filter(None, roots)),
        "search_path": list(sys.path),
    }


def _get_module_file(module: object) -> str:
    """Return `__file__`, bypassing the attribute hooks with which lazy modules import."""
    with suppress(AttributeError):
        return str(object.__getattribute__(module, "__dict__").get("__file__") or "")
    return ""


def compute_fingerprint(settings: Settings, description: Mapping[str, Any]) -> Fingerprint:
    """Digest the options, versions, code and environment variables of a worker on this host."""
    code = description["code"]
    components: dict[str, object] = {
        OPTION_NAMES.get(name, f"--{name}"): value for name, value in settings._asdict().items()
    }
    components["a version or the hardware"] = [describe_machine(), description["environments"]]
    components["the set of installed packages"] = sorted(
        {path.name for entry in code["search_path"] for path in Path(entry).glob("*.dist-info")}
    )
    components["the code of a module or library"], literals = _digest_code(code)
    for name, value in os.environ.items():
        is_relevant = name.startswith(VARIABLE_PREFIXES) or os.fsencode(name) in literals
        if is_relevant and name not in IGNORED_VARIABLES:
            components[f"${name}"] = value
    return {name: compute_digest(value) for name, value in components.items()}


def _digest_code(code: Mapping[str, list[str]]) -> tuple[list[str], set[bytes]]:
    """Return a digest of each code file, and the identifier literals of the user's files."""
    site_directories = {*site.getsitepackages(), site.getusersitepackages()}
    library_directories = (*site_directories, os.path.dirname(os.__file__), "/usr/lib", "/lib")
    library_prefixes = tuple(os.path.join(each, "") for each in library_directories)
    # The files beside a --module are included because its functions may load them on first call.
    module_files = {
        path
        for directory in set(code["module_directories"]) - site_directories
        for path in _find_code_files(Path(directory))
    }
    digests, literals = [], set[bytes]()
    for path in module_files.union(map(Path, code["files"])):
        with suppress(OSError):  # a generated module may have been deleted after its import
            status = path.stat()
            is_library = str(path).startswith(library_prefixes) and path not in module_files
            if is_library or status.st_size > MAX_HASHED_BYTES:
                digests.append(f"{path.name} {status.st_size} {status.st_mtime_ns}")
                continue
            content = path.read_bytes()
            digests.append(f"{path.name} {hashlib.sha256(content).hexdigest()}")
            if not path.is_relative_to(OPTEST_DIRECTORY):
                literals.update(IDENTIFIER_LITERAL.findall(content))
    return sorted(digests), literals


def _find_code_files(directory: Path) -> Iterator[Path]:
    """Yield the code files in `directory` and in the regular packages below it."""
    for parent, subdirectories, names in directory.walk():
        subdirectories[:] = [
            name for name in subdirectories if os.path.exists(parent / name / "__init__.py")
        ]
        yield from (parent / name for name in names if name.endswith(CODE_SUFFIXES))


def compute_digest(value: object) -> str:
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=8).hexdigest()


def list_changes(old: Fingerprint, new: Fingerprint) -> list[str]:
    return sorted(name for name in old.keys() | new.keys() if old.get(name) != new.get(name))
