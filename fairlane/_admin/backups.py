"""`fairlane backup` and `restore`: an embedded installation as one zip file."""

import os
import shutil
import zlib
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import ZIP_DEFLATED, BadZipFile, ZipFile

import msgspec
from msgspec import Struct

from fairlane.fdb_layer import layout
from fairlane.fdb_layer.engines.checked import namespace_prefix
from fairlane.fdb_layer.engines.lmdb_copies import DATA_FILE, copy_together, has_key_outside
from fairlane.fdb_layer.engines.lmdb_environment import Environment
from fairlane.ingest.log.embedded import TOPICS
from fairlane.schemas.config import Config
from fairlane.schemas.errors import InvalidInput, Refused, Unavailable

_MANIFEST = "fairlane-backup.json"
# What zipfile raises for a header with a version, a cipher or a name that it cannot read.
_UNREADABLE = (RuntimeError, ValueError)
_DAMAGED = (BadZipFile, EOFError, KeyError, zlib.error, msgspec.MsgspecError, *_UNREADABLE)


class _Manifest(Struct):
    format: int
    made_at: datetime
    namespace: str
    stores: list[str]  # each is also the name of a file in the archive
    empty: list[str] = []  # those that hold nothing at all


def back_up(config: Config, file: Path) -> int:
    """The file appears only once it is whole. Return its size."""
    stores = _stores(config)
    if not any((path / DATA_FILE).exists() for path in stores):
        raise Refused(f"there is no installation at {config.log.path}; check `--config`")
    manifest = _Manifest(
        layout.FORMAT_VERSION, datetime.now(UTC), config.namespace, sorted(stores.values())
    )
    try:
        earlier = _earlier_backup(file)
        file = file.resolve()  # a link stays, and leads to the new backup
        with TemporaryDirectory(prefix=".fairlane-backup-", dir=file.parent) as folder:
            targets = {path: Path(folder, str(number)) for number, path in enumerate(stores)}
            for target in targets.values():
                target.mkdir()
            copy_together(targets)
            for path, name in stores.items():
                if not has_key_outside(targets[path], ()):
                    manifest.empty.append(name)
                    if earlier and name in earlier.stores and name not in earlier.empty:
                        raise Refused(
                            f"{path} has lost its data, and {file} may be the only copy of it; "
                            "to back up what is left, choose another name"
                        )
            whole = Path(folder, "whole")
            whole.touch(0o600)  # it has every payload
            with ZipFile(whole, "w", ZIP_DEFLATED, compresslevel=1) as archive:
                archive.writestr(_MANIFEST, msgspec.json.encode(manifest))
                for path, name in stores.items():
                    archive.write(targets[path] / DATA_FILE, name)
            _put_in_place(whole, file)
        return file.stat().st_size
    except OSError as error:
        raise Unavailable(f"cannot write {file}: {error.strerror}") from None


def restore(config: Config, file: Path) -> datetime:
    """Changes no store until all have been unpacked and have passed their checksums."""
    stores = _stores(config)
    if not file.is_file():
        raise InvalidInput(f"there is no file {file}")
    try:
        with ZipFile(file) as archive, ExitStack() as stack:
            manifest = _read_manifest(archive)
            _check_fit(config, manifest, file)
            _require_empty(config)
            unpacked = {}
            for path, name in stores.items():
                path.mkdir(parents=True, exist_ok=True)
                folder = stack.enter_context(TemporaryDirectory(prefix=".restoring-", dir=path))
                unpacked[path] = Path(folder, DATA_FILE)
                with archive.open(name) as source, unpacked[path].open("wb") as target:
                    shutil.copyfileobj(source, target)
            _require_empty(config)  # a service may have started meanwhile
            # The log goes first. If this is cut off, a missing database is then reported as lost.
            for path, data in unpacked.items():
                _put_in_place(data, path / DATA_FILE)
    except _DAMAGED as error:
        raise InvalidInput(f"{file} is not a whole Fairlane backup ({error})") from None
    except OSError as error:
        raise Unavailable(f"cannot restore {file}: {error}") from None
    return manifest.made_at


def _stores(config: Config) -> dict[Path, str]:
    """Each folder, the log's first, with a name that says what it holds."""
    places = {f"database-{name}": each.path for name, each in sorted(config.databases.items())}
    stores: dict[Path, list[str]] = {}
    for name, path in ({"log": config.log.path} | places).items():
        if path is None:
            raise Refused(
                "`backup` and `restore` are for an installation that is all embedded; for Kafka "
                "and FoundationDB, see `Back up and restore` in docs/runbooks.md"
            )
        stores.setdefault(path.resolve(), []).append(name)
    return {path: "+".join(names) for path, names in stores.items()}


def _earlier_backup(file: Path) -> _Manifest | None:
    """The one that would be replaced. Raises Refused if anything else would be."""
    if file.exists() and not file.is_file():
        raise Refused(f"{file} is not a regular file; a backup cannot go to a pipe or a device")
    if not file.exists() or not file.stat().st_size:
        return None
    try:
        with ZipFile(file) as archive:
            return _read_manifest(archive)
    except _DAMAGED:
        raise Refused(f"{file} exists and is not a backup; choose another name") from None


def _read_manifest(archive: ZipFile) -> _Manifest:
    return msgspec.json.decode(archive.read(_MANIFEST), type=_Manifest)


def _check_fit(config: Config, manifest: _Manifest, file: Path) -> None:
    if manifest.format > layout.FORMAT_VERSION:
        raise Refused(f"{file} has format version {manifest.format}; upgrade Fairlane")
    names = sorted(_stores(config).values())
    if (manifest.namespace, manifest.stores) != (config.namespace, names):
        raise Refused(
            f"{file} has namespace `{manifest.namespace}` with {', '.join(manifest.stores)}, but "
            f"the configuration has `{config.namespace}` with {', '.join(names)}; restore it "
            "with the configuration that it was made with"
        )


def _require_empty(config: Config) -> None:
    """What `init` or a service stores before the first event does not count."""
    own = namespace_prefix(config.namespace)
    idle = (layout.GENERAL, layout.TOPOLOGY, layout.HISTORY, layout.REPORTS, layout.POLLS)
    idle_keys = (
        *(own + space for space in (*idle, layout.HORIZONS, layout.COUNTERS)),
        namespace_prefix(f"{config.namespace}.log") + TOPICS,
    )
    for path in _stores(config):
        if Environment.in_use(path):
            raise Refused(f"{path} is in use; stop the services and producers, and restore again")
        if has_key_outside(path, idle_keys):
            raise Refused(
                f"the installation is not empty: {path} has data. Move its folders away, or "
                "restore with a configuration that names new ones"
            )


def _put_in_place(source: Path, target: Path) -> None:
    _sync(source)
    source.replace(target)
    _sync(target.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
