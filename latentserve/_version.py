"""The package's version, as pyproject.toml had it at the install."""

from importlib import metadata


def version() -> str:
    try:
        return metadata.version("latentserve")
    except metadata.PackageNotFoundError:
        return "(not installed)"
