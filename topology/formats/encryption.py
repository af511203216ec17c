"""AES-GCM with named keys. The active key encrypts new data, and any configured key decrypts."""

import os
from collections.abc import Mapping

from topology.errors import UserError
from topology.formats.envelope import Sealed

_NONCE_BYTES = 12


class MissingKeyError(UserError):
    """The key that the data needs is not configured. The data is intact, and decrypts once the key is added."""


class Keyring:
    def __init__(self, keys: Mapping[str, bytes] | None = None, active_key_id: str | None = None) -> None:
        self.active_key_id = active_key_id
        self._ciphers = {}
        if keys:
            from cryptography.hazmat.primitives.ciphers.aead import AESGCM

            self._ciphers = {key_id: AESGCM(key) for key_id, key in keys.items()}

    def encrypt(self, data: bytes, associated_data: str) -> Sealed:
        """`associated_data` is authenticated, so that the ciphertext cannot be moved to another record."""
        if self.active_key_id not in self._ciphers:
            raise MissingKeyError(
                f"Encryption key {self.active_key_id!r} is not set here. Add it to [encryption.keys]."
            )
        nonce = os.urandom(_NONCE_BYTES)
        return Sealed(
            self.active_key_id, nonce + self._ciphers[self.active_key_id].encrypt(nonce, data, associated_data.encode())
        )

    def decrypt(self, sealed: Sealed, associated_data: str) -> bytes:
        from cryptography.exceptions import InvalidTag

        if sealed.key_id not in self._ciphers:
            raise MissingKeyError(
                f"{associated_data} is encrypted with key {sealed.key_id!r:.100}, which is not set here. "
                "Add it to [encryption.keys]."
            )
        try:
            return self._ciphers[sealed.key_id].decrypt(
                sealed.data[:_NONCE_BYTES], sealed.data[_NONCE_BYTES:], associated_data.encode()
            )
        except InvalidTag, ValueError:
            raise MissingKeyError(
                f"Key {sealed.key_id!r} does not decrypt {associated_data}. Set that id to the key that encrypted it."
            ) from None
