"""The test split under privacy: each row's side is its own secret coin.

A split by position moves many rows across when one is added. A coin depends on nothing but the
row itself, so adding or removing a row moves no other. The coins are keyed by a secret that stays
on this host: it is never sent, and never stored in a run folder.
"""

import contextlib
import hashlib
import os
import secrets
import tempfile
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np

from aclmpi.data.home import data_home
from aclmpi.errors import InputError

SECRET_FILE = "split-secret"
SECRET_BYTES = 32
FINGERPRINT_BYTES = 8
# A float64 holds so many bits exactly, so a coin never rounds up to 1.
COIN_BITS = 53


@dataclass(frozen=True)
class SplitSecret:
    """The coins of one host and one seed."""

    key: bytes = field(repr=False)
    seed: int

    @property
    def fingerprint(self) -> str:
        """A short hash of the key, by which a resumed run knows that it has the same split."""
        digest = hashlib.blake2b(key=self.key, digest_size=FINGERPRINT_BYTES, person=b"fingerprint")
        return digest.hexdigest()

    def coin(self, client: str, content: bytes, copy: int = 0) -> float:
        """Return the number in [0, 1) of a client's row or subject with this content.

        `copy` tells identical rows apart: it is 0 for the first of them, 1 for the second.
        """
        name = client.encode(errors="backslashreplace")
        header = f"{self.seed} {copy} {len(name)} ".encode()
        digest = hashlib.blake2b(header + name + content, key=self.key, digest_size=8).digest()
        return (int.from_bytes(digest) >> (64 - COIN_BITS)) / 2**COIN_BITS

    def coins(self, client: str, contents: Iterable[bytes]) -> np.ndarray:
        """Return the coin of each of a client's rows. Identical rows get independent coins.

        A row is for testing if its coin is below `data.test_share`.
        """
        copies: Counter[bytes] = Counter()
        coins = []
        for content in contents:
            coins.append(self.coin(client, content, copies[content]))
            copies[content] += 1
        return np.array(coins, np.float64)


def load_split_secret(seed: int) -> SplitSecret:
    """Return this host's coins for a seed. It may fail on one rank alone."""
    return SplitSecret(key=read_secret(), seed=seed)


def read_secret() -> bytes:
    """Return the secret in the data home, which the first use creates.

    Where none can be kept, one is drawn that lasts as long as this process.
    """
    path = data_home() / SECRET_FILE
    try:
        if not path.exists():
            _create_secret(path)
        secret = path.read_bytes()
    except OSError:
        return _secret_of_process()
    if len(secret) != SECRET_BYTES:
        raise InputError(
            f"{path} is damaged. It decides which rows private runs test on. Restore it; or delete "
            "it, after which no earlier private run can be resumed."
        )
    return secret


def _create_secret(path: Path) -> None:
    """Create the file whole, for its owner's eyes alone. Of several processes, the first wins."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=f".{path.name}") as file:  # mode 0600
        file.write(secrets.token_bytes(SECRET_BYTES))
        file.flush()
        os.fsync(file.fileno())
        with contextlib.suppress(FileExistsError):
            os.link(file.name, path)  # unlike a rename, it replaces nothing


@cache
def _secret_of_process() -> bytes:
    return secrets.token_bytes(SECRET_BYTES)
