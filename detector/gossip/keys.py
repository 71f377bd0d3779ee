"""The organisations' keys. Without `organisations`, a whole site is one.

Each has a signing key (Ed25519) and a key for agreement (X25519), of which the others know only the public halves.
Every two organisations derive a cipher (AES-SIV) that no third one has, and each derives one for its own hosts.
AES-SIV needs no nonce, so a detector that restarts with no memory cannot weaken it.
"""

from collections.abc import Sequence

from cryptography.exceptions import InvalidSignature, InvalidTag
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESSIV
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF


class Keyring:
    """What the hosts of one organisation hold. `organisation_of` is by agent."""

    def __init__(
        self,
        signing: Ed25519PrivateKey,
        agreement: X25519PrivateKey,
        public: Sequence[tuple[Ed25519PublicKey, X25519PublicKey]],
        organisation_of: Sequence[int],
    ) -> None:
        self._signing = signing
        shared = (agreement.exchange(theirs) for _, theirs in public)
        ciphers = [AESSIV(HKDF(SHA256(), 32, None, b"gossip").derive(secret)) for secret in shared]
        self._ciphers = [ciphers[organisation] for organisation in organisation_of]
        self._verifying = [public[organisation][0] for organisation in organisation_of]

    def encrypt(self, receiver: int, clear: bytes, secret: bytes) -> bytes:
        """`secret`, with a tag that covers `clear` too."""
        return self._ciphers[receiver].encrypt(secret, [clear])

    def decrypt(self, sender: int, clear: bytes, encrypted: bytes) -> bytes | None:
        """None unless the sender's organisation made it for ours."""
        if sender >= len(self._ciphers):
            return None
        try:
            return self._ciphers[sender].decrypt(encrypted, [clear])
        except InvalidTag:
            return None

    def sign(self, data: bytes) -> bytes:
        return self._signing.sign(data)

    def verify(self, agent: int, data: bytes, signature: bytes) -> bool:
        """Whether that agent's organisation signed it."""
        try:
            self._verifying[agent].verify(signature, data)
        except InvalidSignature:
            return False
        return True


def make_keyrings(organisation_of: Sequence[int]) -> list[Keyring]:
    """By agent, with fresh keys."""
    private = [(Ed25519PrivateKey.generate(), X25519PrivateKey.generate()) for _ in range(max(organisation_of) + 1)]
    public = [(signing.public_key(), agreement.public_key()) for signing, agreement in private]
    rings = [Keyring(*own, public, organisation_of) for own in private]
    return [rings[organisation] for organisation in organisation_of]
