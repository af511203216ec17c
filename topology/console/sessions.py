"""The signed-in browsers of one console process."""

import secrets
from dataclasses import dataclass
from hashlib import sha256

SESSION_SECONDS = 12 * 3600
MAX_SESSIONS = 10_000


@dataclass(frozen=True, slots=True)
class _Session:
    identity: str
    peer_uid: int | None
    expires_at: float


class SessionStore:
    """A cookie is valid only while its session is stored here, so a restart or another replica refuses it.

    Browsers send a cookie to every port of its host, including other users' servers. A session is therefore bound
    to the `peer_uid` that created it.
    """

    def __init__(self) -> None:
        self._sessions: dict[bytes, _Session] = {}  # by the cookie's hash, oldest first

    def create_session(self, identity: str, peer_uid: int | None, now: float) -> str:
        """Returns the cookie's value. At MAX_SESSIONS, the oldest session is evicted."""
        if len(self._sessions) >= MAX_SESSIONS:
            del self._sessions[next(iter(self._sessions))]
        cookie = secrets.token_urlsafe(32)
        self._sessions[_hash_cookie(cookie)] = _Session(identity, peer_uid, now + SESSION_SECONDS)
        return cookie

    def get_identity(self, cookie: str, peer_uid: int | None, now: float) -> str | None:
        session = self._sessions.get(_hash_cookie(cookie))
        return session.identity if session and session.peer_uid == peer_uid and now < session.expires_at else None

    def delete_session(self, cookie: str) -> None:
        self._sessions.pop(_hash_cookie(cookie), None)


def _hash_cookie(cookie: str) -> bytes:
    """The duration of a lookup by hash reveals nothing about a stored cookie."""
    return sha256(cookie.encode(errors="replace")).digest()
