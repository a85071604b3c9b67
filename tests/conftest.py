import re
import shutil

import pytest
from models.server import ModelServer
from servers import Postgres, Temporal, postgres_programs

from support import needs

# The files whose tests run on both databases if they take `store`: storage, nested calls, aborts, recovery, notices.
ON_BOTH = re.compile(
    r"storage/test_storage|calls/test_(nested|recovery|kills)|core/test_(ownership|closing|signals|processes)"
    r"|host/test_delivery"
)


def pytest_generate_tests(metafunc):
    if "store" in metafunc.fixturenames and ON_BOTH.search(metafunc.definition.nodeid):
        metafunc.parametrize("store", ["sqlite", "postgres"], indirect=True)


@pytest.fixture
def store(request, tmp_path):
    """The name of a store that doesn't exist yet."""
    if getattr(request, "param", "sqlite") == "postgres":
        return request.getfixturevalue("postgres").new_store()
    return tmp_path / "store.db"


@pytest.fixture
def server():
    with ModelServer() as server:
        yield server


@pytest.fixture(scope="session")
def postgres():
    needs(postgres_programs(), "PostgreSQL's initdb and pg_ctl (see .ci/setup/fleet.sh)")
    with Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def temporal():
    needs(shutil.which("temporal"), "Temporal's command line, `temporal` (see .ci/setup/fleet.sh)")
    with Temporal() as server:
        yield server
