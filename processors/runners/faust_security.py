"""librdkafka's security settings, in the words of the client that faust uses."""

import os
import ssl
from typing import Any

from fairlane.schemas.config import LogConfig
from fairlane.schemas.errors import ConfigError

_MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512")
_REMEDY = "use `fairlane process --runner direct`"


def aiokafka_security(log: LogConfig) -> dict[str, Any]:
    """Refuses a setting that it cannot honour, rather than connect without it."""
    # `https.*` is only for fetching OAUTHBEARER's tokens, so other mechanisms lose nothing.
    left = {name: x.reveal() for name, x in log.client.items() if not name.startswith("https.")}
    protocol = left.pop("security.protocol", "plaintext").upper()
    settings: dict[str, Any] = {"security_protocol": protocol}
    if protocol.startswith("SASL"):
        mechanism = left.pop("sasl.mechanism", left.pop("sasl.mechanisms", "GSSAPI")).upper()
        if mechanism not in _MECHANISMS:
            raise ConfigError(
                f"the faust runner takes only {', '.join(_MECHANISMS)} as `log.sasl.mechanism`; "
                f"for OAUTHBEARER, {_REMEDY}"
            )
        settings |= {
            "sasl_mechanism": mechanism,
            "sasl_plain_username": left.pop("sasl.username", None),
            "sasl_plain_password": left.pop("sasl.password", None),
        }
    if protocol.endswith("SSL"):
        try:
            settings["ssl_context"] = _tls_context(left)
        except OSError as error:
            raise ConfigError(f"`log`: cannot load the `ssl.*` files: {error}") from None
    if left:
        raise ConfigError(
            f"the faust runner cannot use `log.{min(left)}` over {protocol}; remove it or {_REMEDY}"
        )
    return settings


def _tls_context(left: dict[str, str]) -> ssl.SSLContext:
    authorities = left.pop("ssl.ca.location", "probe")
    place: dict[str, Any] = {"capath" if os.path.isdir(authorities) else "cafile": authorities}
    if authorities == "probe":  # librdkafka's word for the system's own
        place = {}
    context = ssl.create_default_context(cadata=left.pop("ssl.ca.pem", None), **place)
    # From Python 3.13 the default refuses a CA with no key usage, which librdkafka accepts.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if left.pop("ssl.endpoint.identification.algorithm", "https") == "none":
        context.check_hostname = False
    if "ssl.certificate.location" in left:
        context.load_cert_chain(
            left.pop("ssl.certificate.location"),
            left.pop("ssl.key.location", None),
            left.pop("ssl.key.password", ""),  # None would prompt on the terminal
        )
    return context
