"""Finding and reading the configuration file."""

import os
import tomllib
from pathlib import Path

from fairlane.schemas.config import Config, parse_config
from fairlane.schemas.errors import ConfigError

ConfigSource = Config | str | os.PathLike[str] | None


def load_config(source: ConfigSource = None) -> Config:
    """Use `source`, else $FAIRLANE_CONFIG, else ./fairlane.toml, else the embedded default."""
    if isinstance(source, Config):
        return source
    named = source or os.environ.get("FAIRLANE_CONFIG")
    path = Path(named or "fairlane.toml").absolute()
    if not named and not path.exists():
        return parse_config({}, path.parent)
    try:
        return parse_config(tomllib.loads(path.read_text(encoding="utf-8-sig")), path.parent)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise ConfigError(f"{path}: {error}") from None
