"""A deployment for moves and replays, on the embedded engines or on Kafka and two clusters."""

import shutil
from contextlib import closing, contextmanager

from fairlane.ingest.log import open_log
from tests.servers import FdbCluster
from tests.support.deployment import Deployment

DATABASES = ("free", "pro")


class Site(Deployment):
    """A processor for each database and one service, all running."""

    def __init__(self, folder, clusters=(), **settings):
        super().__init__(folder, clusters=clusters, log={"partitions": 2}, **settings)
        self.clusters = dict(zip(DATABASES, clusters, strict=False))

    def begin(self, log):
        self.log = log
        self.init()
        self.processors = {x: self.process("--database", x, wait=False) for x in DATABASES}
        self.service = self.serve()
        return self

    def applied(self):
        """Wait until every database has applied its topics and published its outcomes."""

        def caught_up():
            return all(
                each.ready and each.lag and not any([each.held, each.outbox, *each.lag.values()])
                for each in self.admin.status().databases
            )

        self.until(lambda: caught_up() and caught_up(), "the log to be applied", timeout=150)

    @contextmanager
    def outage(self, database):
        """An embedded database cannot stop, so there its processor does."""
        server = self.clusters.get(database, self.processors[database])
        server.kill()
        try:
            yield
        finally:
            server.start()

    @contextmanager
    def loss(self, database):
        """Delete a database's data. Only an embedded one's users must stop for that."""
        if self.clusters:
            self.clusters[database].wipe()
            yield
            return
        users = [*self.processors.values(), self.service]
        for user in users:
            user.kill()
        shutil.rmtree(self.config.databases[database].path)
        yield
        for user in users:
            user.start(wait=False)
        self.service.wait_until_ready()


@contextmanager
def site_on(engines, request, fragile=(), **settings):
    """`fragile` names the databases that will have an `outage` or a `loss`."""
    fixture = request.getfixturevalue
    settings["namespace"] = fixture("namespace")
    if engines == "servers":
        settings["clusters"] = [
            fixture("own_server")(FdbCluster) if name in fragile else shared
            for name, shared in zip(DATABASES, fixture("fdb_clusters"), strict=True)
        ]
        settings["kafka"] = fixture("kafka")
    with Site(fixture("tmp_path"), **settings) as site, closing(open_log(site.config)) as log:
        yield site.begin(log)
