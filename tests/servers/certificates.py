"""A self-made certificate authority, and one certificate that servers and clients share."""

import subprocess
from pathlib import Path

from tests.servers.base import LOOPBACK, program


class Certificates:
    """`ca`, `cert` and `key` are PEM files, and `bundle` holds the last two together.

    The authority is as plain as `openssl req -x509` makes it, like many an operator's.
    """

    def __init__(self, folder, ips=(LOOPBACK.ip,)):
        folder = Path(folder).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        self.ca, self.cert, self.key, self.bundle = (
            folder / f"{name}.pem" for name in ("ca", "cert", "key", "bundle")
        )
        authority_key = folder / "ca-key.pem"
        _certify("authority", self.ca, authority_key)
        _certify(
            "fairlane",
            self.cert,
            self.key,
            *("-CA", self.ca, "-CAkey", authority_key),
            *("-addext", "basicConstraints=CA:FALSE"),
            *("-addext", "subjectAltName=" + ",".join(f"IP:{ip}" for ip in ips)),
        )
        self.bundle.write_text(self.key.read_text() + self.cert.read_text())

    def ca_folder(self, folder):
        """Make a folder in which OpenSSL finds the authority, and return it."""
        folder.mkdir()
        (folder / "ca.pem").write_text(self.ca.read_text())
        subprocess.run([program("openssl"), "rehash", folder], check=True)
        return folder

    @property
    def fdb_env(self):
        """FoundationDB's client reads these once in a process, when it first connects."""
        return {
            "FDB_TLS_CA_FILE": str(self.ca),
            "FDB_TLS_CERTIFICATE_FILE": str(self.cert),
            "FDB_TLS_KEY_FILE": str(self.key),
        }


def _certify(name, cert, key, *options):
    command = [program("openssl"), "req", "-x509", "-days", "60", "-subj", f"/CN={name}"]
    command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes"]
    subprocess.run(
        [*command, "-out", cert, "-keyout", key, *options], check=True, capture_output=True
    )
