"""The settings of the configuration file, and their validation."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

import msgspec
from msgspec import Meta, Struct, field

from fairlane.schemas.decoding import describe
from fairlane.schemas.errors import ConfigError, InvalidInput, unknown_name
from fairlane.schemas.times import seconds

Role = Literal["publish", "execute", "read", "admin"]

# These become parts of topic names, where Kafka cannot tell `.` from `_`.
Label = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9][A-Za-z0-9_-]{0,59}\Z")]

_CLIENT_SECTIONS = ("security", "sasl", "ssl", "https")
_LEAST_KEY_CHARS = 32
_ORIGIN = r"[a-z][a-z0-9+.-]*://([a-z0-9_.-]+|\[[0-9a-f:]+\])(:[0-9]+)?"


class Duration(float):
    """Seconds, written as a number or as text such as `24h`."""

    @property
    def ms(self) -> int:
        return round(self * 1000)


class Secret:
    """Text that does not print."""

    def __init__(self, text: str) -> None:
        self._text = text

    def reveal(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return "<secret>"


class _Section(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class LogConfig(_Section, frozen=True):
    kafka: str | None = None
    path: Path | None = None
    partitions: Annotated[int, Meta(ge=1, le=4096)] = 4
    replication: Annotated[int, Meta(ge=1)] | None = None
    retention: Duration = Duration(7 * 86_400)
    # librdkafka's settings that begin with one of _CLIENT_SECTIONS, gathered from the section.
    client: dict[str, Secret] = {}

    def __post_init__(self) -> None:
        if (self.kafka is None) == (self.path is None):
            raise ValueError("give either `kafka` or `path`")


class CacheConfig(_Section, frozen=True):
    redis: Secret | None = None


class MetadataConfig(_Section, frozen=True):
    database: str | None = None


class ServerConfig(_Section, frozen=True):
    url: str = "http://127.0.0.1:7480"
    token: Secret | None = None
    tokens: dict[Role, list[Secret]] = {}
    signing_key: Secret | None = None
    origins: list[str] = []
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_ca: Path | None = None

    def __post_init__(self) -> None:
        url = urlsplit(self.url)
        if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
            raise ValueError("`url` must look like http://127.0.0.1:7480")
        if url.username is not None:
            raise ValueError("`url` must not hold credentials; use `token`")
        if (self.tls_cert is None) != (self.tls_key is None):
            raise ValueError("give both `tls_cert` and `tls_key`")
        if self.signing_key and len(self.signing_key.reveal()) < _LEAST_KEY_CHARS:
            raise ValueError(
                f"`signing_key` needs at least {_LEAST_KEY_CHARS} characters; "
                "make one with: openssl rand -hex 32"
            )
        if self.origins and not self.signing_key:
            raise ValueError("`origins` needs `signing_key`, since pages call with its tokens")
        for origin in self.origins:
            if not re.fullmatch(_ORIGIN, origin) or re.fullmatch("http:.*:80|https:.*:443", origin):
                raise ValueError(
                    f"`origins`: write `{origin}` as a browser sends it, such as "
                    "https://app.example.com: in lower case, with no path, wildcard or default port"
                )


class DatabaseConfig(_Section, frozen=True):
    cluster_file: Path | None = None
    path: Path | None = None

    def __post_init__(self) -> None:
        if (self.cluster_file is None) == (self.path is None):
            raise ValueError("give either `cluster_file` or `path`")


class TierConfig(_Section, frozen=True):
    database: str
    shards: Annotated[int, Meta(ge=1, le=4096)] = 1


class RebalanceConfig(_Section, frozen=True):
    automatic: bool = False
    cool_down: Duration = Duration(3600)


class Config(_Section, frozen=True, kw_only=True):
    namespace: Label = "fairlane"
    default_tier: str = "free"
    dedupe_window: Duration = Duration(86_400)
    snapshot_interval: Duration = Duration(86_400)
    sequential_share: Annotated[float, Meta(ge=0, le=1)] = 0.1
    log: LogConfig
    cache: CacheConfig = field(default_factory=CacheConfig)
    metadata: MetadataConfig = field(default_factory=MetadataConfig)
    server: ServerConfig = field(default_factory=ServerConfig)
    rebalance: RebalanceConfig = field(default_factory=RebalanceConfig)
    databases: dict[Label, DatabaseConfig]
    tiers: dict[Label, TierConfig]

    def __post_init__(self) -> None:
        for name, tier in self.tiers.items():
            if "-" in name and name.rpartition("-")[2].isdigit():
                raise ValueError(f"tier `{name}` would read as a shard; don't end it in -<digits>")
            self.check_database(tier.database)
        if self.default_tier not in self.tiers:
            raise ValueError(
                "`default_tier`: " + unknown_name("tier", self.default_tier, self.tiers)
            )
        self.check_database(self.metadata_database)
        places = {(place.cluster_file, place.path) for place in self.databases.values()}
        if len(places) < len(self.databases):
            raise ValueError(
                "two databases name the same place; give two tiers one database instead"
            )

    @property
    def metadata_database(self) -> str:
        return self.metadata.database or self.default_database

    @property
    def default_database(self) -> str:
        return self.tiers[self.default_tier].database

    def check_database(self, name: str) -> None:
        if name not in self.databases:
            raise InvalidInput(unknown_name("database", name, self.databases))

    def shards(self) -> dict[str, str]:
        """Every shard, with its database."""
        return {
            shard: tier.database
            for name, tier in self.tiers.items()
            for shard in self.shards_of(name)
        }

    def shards_of(self, tier: str) -> list[str]:
        if tier not in self.tiers:
            raise InvalidInput(unknown_name("tier", tier, self.tiers))
        return [f"{tier}-{number}" for number in range(self.tiers[tier].shards)]


def parse_config(table: dict[str, Any], folder: Path) -> Config:
    """Read settings whose relative paths start at `folder`. What is left out is embedded."""

    def convert(kind: type, value: Any) -> Any:
        if kind is Duration and type(value) in (int, float, str):
            return Duration(seconds(value))
        if not isinstance(value, str) or not value:
            raise TypeError("expected a duration" if kind is Duration else "expected some text")
        return Secret(value) if kind is Secret else folder / Path(value).expanduser()

    table = {"log": {"path": ".fairlane/log"}} | table
    if "databases" not in table:
        table["databases"] = {name: {"path": f".fairlane/{name}"} for name in ("free", "pro")}
        table.setdefault(
            "tiers",
            {"free": {"database": "free", "shards": 4}, "pro": {"database": "pro", "shards": 2}},
        )
    if isinstance(table["log"], dict):
        table["log"] = _gather_client_settings(table["log"], folder)
    try:
        return msgspec.convert(table, Config, dec_hook=convert)
    except msgspec.ValidationError as error:
        raise ConfigError(describe(error, Config, "setting")) from None


def _gather_client_settings(section: dict[str, Any], folder: Path) -> dict[str, Any]:
    own: dict[str, Any] = {}
    client: dict[str, str] = {}
    pending = list(section.items())
    for name, value in pending:
        if name.partition(".")[0] not in _CLIENT_SECTIONS:
            own[name] = value
        elif isinstance(value, dict):  # TOML reads an unquoted dotted name as nested tables
            pending.extend((f"{name}.{inner}", nested) for inner, nested in value.items())
        elif name.endswith(".location") and value not in ("probe", ""):
            client[name] = str(folder / Path(str(value)).expanduser())
        else:
            client[name] = str(value).lower() if isinstance(value, bool) else str(value)
    return {"client": client} | own
