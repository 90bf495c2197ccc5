"""What a database stores about itself and its installation, and how a configuration may change it.

Any service may add tiers and shards. Only `init` removes them, so a process with an outdated file
can neither drop a shard nor bring one back.
"""

from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from fairlane.schemas.config import Config


class Tier(Struct, frozen=True, omit_defaults=True):
    database: str
    shards: int  # how many may hold accounts; 0 once the tier has been removed
    open: int  # how many of them, from the first, take more accounts
    shrunk: bool = False  # whether it has had more shards
    to: str | None = None  # the tier that takes its accounts when none of its shards is open


class Topology(Struct, frozen=True, omit_defaults=True):
    name: str
    databases: list[str] = []
    tiers: dict[str, Tier] = {}  # all that the installation has ever had
    former: list[str] = []  # databases that have been removed

    def missing_from(self, config: Config) -> list[str]:
        """What the installation has and the configuration lacks, in words."""
        missing = [f"database `{name}`" for name in self.databases if name not in config.databases]
        for name, tier in self.tiers.items():
            count = _count(config, name, tier)
            if count < tier.shards:
                whole = f"tier `{name}` on database `{tier.database}`"
                missing.append(
                    f"shards {count} to {tier.shards - 1} of {whole}" if count else whole
                )
        return missing

    def with_additions(self, config: Config, *, reopen: bool = False) -> "Topology":
        """What has been removed comes back only with `reopen`."""
        former = [name for name in self.former if not (reopen and name in config.databases)]
        tiers = dict(self.tiers)
        for name, new in config.tiers.items():
            old = tiers.setdefault(name, Tier(new.database, 0, 0, shrunk=new.database in former))
            retiring = old.open < old.shards
            if new.shards > old.shards and (reopen or not old.shrunk):
                count = old.open if retiring else new.shards
                tiers[name] = replace(old, database=new.database, shards=new.shards, open=count)
        databases = sorted({*self.databases, *config.databases} - {*former})
        return Topology(self.name, databases, tiers, former)

    def closed_to(self, config: Config) -> "Topology":
        """With no more accounts for the shards that the configuration lacks."""
        tiers = {
            name: replace(tier, open=min(tier.open, _count(config, name, tier)))
            for name, tier in self.tiers.items()
        }
        return replace(self, tiers=tiers)

    def with_removals(self, config: Config) -> "Topology":
        tiers = dict(self.closed_to(config).tiers)
        for name, tier in tiers.items():
            if (count := _count(config, name, tier)) < tier.shards:
                tiers[name] = replace(tier, shards=count, shrunk=True)
        kept = [name for name in self.databases if name in config.databases]
        return Topology(self.name, kept, tiers, sorted({*self.former, *self.databases} - {*kept}))

    def is_open(self, shard: str) -> bool:
        name, _, number = shard.rpartition("-")
        return name not in self.tiers or int(number) < self.tiers[name].open

    def has_removed(self, tier_or_shard: str) -> bool:
        """Whether it may name something that the installation once had."""
        tier = self.tiers.get(tier_of(tier_or_shard))
        return tier is not None and tier.shrunk

    def open_shards(self, config: Config, tier: str) -> tuple[str, list[str]]:
        """The database and the shards for an account that asks for `tier`, which may have gone."""
        for name in (*self._successors(tier), *self._successors(config.default_tier), *self.tiers):
            known = self.tiers.get(name)
            if known is None and name in config.tiers:
                return config.tiers[name].database, config.shards_of(name)
            if known and known.open:
                count = min(known.open, _count(config, name, known) or known.open)
                return known.database, [f"{name}-{number}" for number in range(count)]
        return config.default_database, config.shards_of(config.default_tier)

    def _successors(self, tier: str | None) -> Iterator[str]:
        for _ in range(len(self.tiers) + 1):
            if tier is None:
                return
            yield tier
            tier = self.tiers[tier].to if tier in self.tiers else None


# For a database that has stored none yet. It leaves every choice to the configuration.
UNKNOWN = Topology("")


def tier_of(tier_or_shard: str) -> str:
    name, _, number = tier_or_shard.rpartition("-")
    return name if name and number.isdigit() else tier_or_shard


def _count(config: Config, name: str, tier: Tier) -> int:
    """How many of the tier's shards the configuration has, on the same database."""
    new = config.tiers.get(name)
    return new.shards if new and new.database == tier.database else 0
