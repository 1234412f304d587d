"""Fixtures that provide a data directory and a catalog of it."""

import time

import pytest

from opl.trainers.data.catalog import Catalog
from opl.trainers.data.inventory import DataOptions
from tests.trainers.data.sample_files import scan_catalog


@pytest.fixture
def data_directory(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


@pytest.fixture
def start_catalog(data_directory, tmp_path):
    """A function that closes the previous catalog, opens one as a new worker would, and scans."""
    open_catalogs = []

    def restart_catalog(path=data_directory, clock=time.time, **options):
        while open_catalogs:
            open_catalogs.pop().close()
        open_catalogs.append(
            Catalog(DataOptions(path=path, **options), tmp_path / "catalog", clock)
        )
        scan_catalog(open_catalogs[0])
        return open_catalogs[0]

    yield restart_catalog
    for catalog in open_catalogs:
        catalog.close()
