"""A model that is only a config, as a folder that the loader can read."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from latentserve.errors import EngineError


@contextlib.contextmanager
def config_folder(name: str, config: Path | bytes) -> Iterator[Path]:
    """A temporary folder that holds `config` as its config.json. Errors from the block call the model `name`."""
    try:
        content = config.read_bytes() if isinstance(config, Path) else config
    except OSError as error:
        raise EngineError(f"cannot read {name}: {error.strerror}") from None
    with tempfile.TemporaryDirectory(prefix="latentserve-") as temporary:
        folder = Path(temporary).resolve()
        (folder / "config.json").write_bytes(content)
        try:
            yield folder
        except EngineError as error:
            raise EngineError(str(error).replace(f"{folder}/config.json", name).replace(str(folder), name)) from None
