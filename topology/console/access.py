"""The console's authentication settings and allowed Host names."""

import hmac
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from ipaddress import IPv4Network, IPv6Network, ip_address

from topology.errors import UserError

TOKEN_VARIABLE = "DLQ_CONSOLE_TOKEN"
MIN_TOKEN_LENGTH = 16

_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")
_HOST_HEADER = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_.-]+))(?::([0-9]{1,5}))?")


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _parse_hostname(host: str) -> str | None:
    match = _HOST_HEADER.fullmatch(host.lower())
    return (match[1] or match[2]) if match else None


def get_cookie_name(host: str) -> str:
    """Cookies are not scoped by port, so the name has the port of `host`, the browser's Host header."""
    match = _HOST_HEADER.fullmatch(host.lower())
    return f"dlq_console_{match[3]}" if match and match[3] else "dlq_console"


def _compare_secret(candidate: str, secret: str) -> bool:
    return hmac.compare_digest(candidate.encode(errors="replace"), secret.encode(errors="replace"))


@dataclass(frozen=True, kw_only=True)
class AccessPolicy:
    """The constructor raises UserError if the settings would allow unauthenticated access from a network."""

    host: str = "127.0.0.1"
    allowed_hosts: Sequence[str] = ()
    read_only: bool = False
    token: str | None = field(default=None, repr=False)
    trusted_proxies: Sequence[IPv4Network | IPv6Network] = ()
    identity_header: str | None = None

    def __post_init__(self) -> None:
        if self.token is not None and len(self.token) < MIN_TOKEN_LENGTH:
            raise UserError(f"The token has under {MIN_TOKEN_LENGTH} characters. Make one with: openssl rand -hex 32")
        if bool(self.trusted_proxies) != bool(self.identity_header):
            raise UserError("--trusted-proxy and --identity-header go together: anyone else could forge the header.")
        if any(network.prefixlen == 0 for network in self.trusted_proxies):
            raise UserError("--trusted-proxy covers every address, so anyone could forge the header. Name the proxy's.")
        if self.generated_token and not _is_loopback(self.host):
            raise UserError(
                f"On {self.host!r} anyone who reaches the console could read payloads and act. Set {TOKEN_VARIABLE} "
                "or --token-file, or put it behind a proxy with --trusted-proxy and --identity-header."
            )
        for name in self.allowed_hosts:
            if _parse_hostname(name) is None:
                raise UserError(f"--allow-host takes a name such as dlq.example.com, and {name!r} is not one.")

    @cached_property
    def generated_token(self) -> str | None:
        """A random token if neither `token` nor `trusted_proxies` is set. It identifies the console's own user."""
        return None if self.token or self.trusted_proxies else secrets.token_hex(24)

    @property
    def has_token(self) -> bool:
        return bool(self.token or self.generated_token)

    def is_allowed_host(self, host: str) -> bool:
        """Check the Host header against the allowed names, to prevent DNS rebinding.

        The port is ignored, because a tunnel changes it.
        """
        return _parse_hostname(host) in {*_LOOPBACK_NAMES, self.host.lower(), *map(_parse_hostname, self.allowed_hosts)}

    def is_trusted_proxy(self, peer: str | None) -> bool:
        return peer is not None and any(ip_address(peer) in network for network in self.trusted_proxies)

    def is_valid_token(self, token: str) -> bool:
        expected = self.token or self.generated_token
        return expected is not None and _compare_secret(token, expected)
