"""Programs and libraries from conda-forge."""

import subprocess
from functools import cache
from pathlib import Path

from support.mounts import REPOSITORY


@cache
def conda_prefix(name):
    """Where scripts/conda-env keeps this set of packages. It installs them if they are missing."""
    return Path(subprocess.check_output([REPOSITORY / "scripts/conda-env", name], text=True).strip())
