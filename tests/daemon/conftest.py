import os

import pytest

from tests.daemon.helpers import noise


@pytest.fixture
def as_root():
    if os.geteuid():
        pytest.skip("needs root")


@pytest.fixture
def files():
    return {"a.txt": b"one\n", "src/big.bin": noise(400_000), **{f"src/{n}.bin": noise(5000, n) for n in range(20)}}


@pytest.fixture
def repo(own_host, files):
    """An upstream of `own_host` with one commit. No daemon runs yet."""
    origin = own_host.origin()
    origin.commit(files)
    return origin
