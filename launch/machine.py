"""What the workers need of this machine, and what its administrator has set for them."""

import os
import shutil
import sysconfig
from pathlib import Path

from latentserve.errors import EngineError

SYSTEM_NCCL_CONF = "/etc/nccl.conf"


def check_compiler() -> None:
    """On a GPU, Triton builds small C extensions as it starts, unless its cache has them."""
    from triton import knobs

    if knobs.build.impl or any(Path(knobs.cache.dir).glob("*/*_utils*.so")):
        return
    named = os.environ.get("CC")
    if not any(map(shutil.which, [named] if named else ["gcc", "clang"])):
        missing = f"CC names {named}, which is not there" if named else "PATH has neither gcc nor clang"
        raise EngineError(f"Triton needs a C compiler on a GPU, and {missing}. On Debian or Ubuntu: apt install gcc")
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # Debian's own has no headers
    folders = [sysconfig.get_path("include", scheme), "/usr/include", "/usr/local/include"]
    folders += [each for name in ("CPATH", "C_INCLUDE_PATH") for each in os.environ.get(name, "").split(os.pathsep)]
    if not any(os.path.exists(os.path.join(folder, "Python.h")) for folder in folders):
        raise EngineError(
            f"Triton needs Python's headers on a GPU, and {folders[0]} has no Python.h. "
            f"On Debian or Ubuntu: apt install python{sysconfig.get_python_version()}-dev"
        )


def interface_variables(interface: str) -> dict[str, str]:
    """Defaults that put the collectives on `interface`. NCCL lets a variable override its files, so those are read."""
    variables = {"GLOO_SOCKET_IFNAME": interface}
    files = os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"), SYSTEM_NCCL_CONF
    if not any(line.startswith(b"NCCL_SOCKET_IFNAME=") for file in files for line in _lines(file)):
        variables["NCCL_SOCKET_IFNAME"] = f"={interface}"  # without the sign it is a prefix, and eth1 matches eth10
    return variables


def sharing_variables(rank: int) -> dict[str, str]:
    """For ranks that share a GPU. NCCL takes those with different host ids for different machines."""
    return {"NCCL_HOSTID": f"rank{rank}", "NCCL_IB_DISABLE": "1"}


def _lines(file: str) -> list[bytes]:
    try:
        return Path(file).read_bytes().splitlines()
    except OSError:
        return []
