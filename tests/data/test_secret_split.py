"""The coins by which private runs choose their test rows."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from aclmpi import InputError
from aclmpi.data.home import data_home
from aclmpi.data.partitioning.secret_split import SplitSecret, read_secret

SECRET = SplitSecret(key=bytes(32), seed=0)
ROWS = [str(number % 700).encode() for number in range(2000)]  # with two or three of each


def test_coins_are_uniform_and_identical_rows_get_their_own():
    coins = SECRET.coins("a", ROWS)
    assert stats.kstest(coins, "uniform").pvalue > 0.01
    assert len(set(coins)) == len(ROWS)


@pytest.mark.parametrize("added", [b"another", b"5"])
def test_a_row_added_anywhere_changes_no_other_coin(added):
    def tossed(rows):
        return set(zip(rows, SECRET.coins("a", rows), strict=True))

    before = tossed(ROWS)
    after = tossed([added, *reversed(ROWS)])
    assert before < after and len(after - before) == 1


def test_the_key_the_seed_and_the_client_each_give_other_coins():
    others = [
        SplitSecret(key=b"k" * 32, seed=0).coins("a", ROWS),
        SplitSecret(key=bytes(32), seed=1).coins("a", ROWS),
        SECRET.coins("b", ROWS),
    ]
    for coins in others:
        assert abs(np.corrcoef(SECRET.coins("a", ROWS), coins)[0, 1]) < 0.1


def test_racing_readers_get_one_secret_that_only_its_owner_can_read():
    with ThreadPoolExecutor(8) as pool:
        found = {future.result() for future in [pool.submit(read_secret) for _ in range(8)]}
    (path,) = data_home().iterdir()
    assert found == {path.read_bytes()}
    assert path.stat().st_mode & 0o777 == 0o600

    path.write_bytes(b"")
    with pytest.raises(InputError, match="split-secret is damaged"):
        read_secret()


def test_without_a_data_home_the_secret_lasts_for_the_process(monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("ACLMPI_DATA", "file/home")
    assert read_secret() == read_secret() != bytes(32)
