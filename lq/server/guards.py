"""Access checks: require the token or else our own user, and reject requests from web pages."""

import base64
import hmac
import ipaddress
from contextlib import suppress

from runutils.lq.server.http import Head, HttpError
from runutils.lq.server.service import Service


def check(service: Service, head: Head, is_other_user: bool) -> None:
    """Raise HttpError unless the request may be served. It is refused if:

    - it comes from another user, and the server is private;
    - a web page of another origin sent it;
    - it lacks the server's token;
    - no token is set, and it names a host that is not this loopback server.

    A health check needs neither the user nor the token.
    """
    is_public = head.is_safe and head.path.partition(b"?")[0] == b"/-/health"
    if is_other_user and not is_public:
        raise HttpError(
            403, "refused: this lq serves only its own user; start it with a token or --no-auth"
        )
    host, origin = head.host, head.headers.get(b"origin")
    if origin is not None and origin.lower() not in (b"http://" + host, b"https://" + host):
        raise HttpError(403, "refused: a foreign Origin, as from a web page")
    if token := service.settings.token:
        if not is_public and not hmac.compare_digest(_offered_token(head), token):
            raise HttpError(401, "a token is required, as a bearer token or basic-auth password")
    # DNS rebinding: a page whose name resolves to 127.0.0.1 would pass the Origin check.
    elif service.on_loopback and host and not _is_local(host.decode("latin-1"), service):
        raise HttpError(403, "refused: a foreign Host; use 127.0.0.1 or localhost, or set a token")
    if is_public and head.length != 0:
        # It would take memory that is meant for clients with a token.
        raise HttpError(400, "a health check takes no body")


def _is_local(host: str, service: Service) -> bool:
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    with suppress(ValueError):
        address = ipaddress.ip_address(name)
        return address.is_loopback or address.is_unspecified
    return name.removesuffix(".") in ("localhost", service.settings.host.lower())


def _offered_token(head: Head) -> bytes:
    scheme, _, credentials = head.headers.get(b"authorization", b"").partition(b" ")
    if scheme.lower() == b"basic":
        with suppress(ValueError):
            return base64.b64decode(credentials).partition(b":")[2]
    return credentials.strip() if scheme.lower() == b"bearer" else b""
