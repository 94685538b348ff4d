"""Keeps every test off the user's cache folder and off the network."""

import multiprocessing

import pytest

# Python 3.14 would import torch anew in each worker. Tests of the other methods ask for them.
multiprocessing.set_start_method("fork", force=True)


@pytest.fixture(autouse=True, scope="session")
def _environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHARDPIPE_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("SHARDPIPE_CACHE_LIMIT", raising=False)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        yield


@pytest.fixture
def cache_folder(tmp_path_factory, monkeypatch):
    """A cache of this test's own, which does not exist yet."""
    folder = tmp_path_factory.mktemp("own") / "cache"
    monkeypatch.setenv("SHARDPIPE_CACHE", str(folder))
    return folder


@pytest.fixture(scope="session")
def s3_endpoint():
    """The URL of an S3 server on loopback."""
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()
