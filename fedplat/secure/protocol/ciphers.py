"""The keys that follow from a round's secrets."""

from __future__ import annotations

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedplat.core.errors import MessageError

TAG_BYTES = 16


def derived(secret: bytes, purpose: str, context: bytes = b"") -> bytes:
    return HKDF(hashes.SHA256(), 32, None, f"fedplat secure sum: {purpose}\0".encode() + context).derive(secret)


def commitment_to(seed: bytes) -> bytes:
    return derived(seed, "commitment")


def own_mask_key(seed: bytes) -> bytes:
    return derived(seed, "own mask")


class KeyPair:
    """For X25519. It follows from one secret, so that the secret can be shared out."""

    def __init__(self, secret: bytes) -> None:
        self._private = X25519PrivateKey.from_private_bytes(derived(secret, "key pair"))
        self.public = self._private.public_key().public_bytes_raw()

    def agreed(self, public: bytes, purpose: str, view: bytes) -> bytes:
        """The key that the owner of `public` gets too, if it has the same view of the round."""
        try:
            return derived(self._private.exchange(X25519PublicKey.from_public_bytes(public)), purpose, view)
        except ValueError:
            raise MessageError("it holds a key with which no secret can be agreed") from None

    def mask_key(self, public: bytes, view: bytes) -> bytes:
        return self.agreed(public, "pair mask", view)


def sealed(key: bytes, sender: int, text: bytes) -> bytes:
    """A key serves one message each way, so the sender's number will do as the nonce."""
    return AESGCM(key).encrypt(sender.to_bytes(12, "little"), text, None)


def opened(key: bytes, sender: int, box: bytes) -> bytes:
    try:
        return AESGCM(key).decrypt(sender.to_bytes(12, "little"), box, None)
    except InvalidTag:
        raise MessageError(
            f"client {sender}'s shares were changed, or it was given another cohort or other terms"
        ) from None
