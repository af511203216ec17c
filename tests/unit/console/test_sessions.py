"""The console's session store."""

from topology.console.sessions import MAX_SESSIONS, SESSION_SECONDS, SessionStore


def test_session_is_valid_for_one_store_one_uid_and_a_limited_time():
    store = SessionStore()
    cookie = store.create_session("Zoë. on call", 501, 1000)
    assert store.get_identity(cookie, 501, 1000 + SESSION_SECONDS - 1) == "Zoë. on call"
    assert store.get_identity(cookie, 501, 1000 + SESSION_SECONDS) is None
    assert [store.get_identity(cookie, uid, 1000) for uid in (502, 0, None)] == [None] * 3
    assert [store.get_identity(value, 501, 1000) for value in ("9" + cookie, "", "\udc80")] == [None] * 3
    assert SessionStore().get_identity(cookie, 501, 1000) is None


def test_full_store_evicts_its_oldest_session():
    store = SessionStore()
    cookies = [store.create_session("me", None, 0) for _ in range(MAX_SESSIONS + 2)]
    assert [store.get_identity(cookie, None, 0) for cookie in cookies] == [None] * 2 + ["me"] * MAX_SESSIONS
