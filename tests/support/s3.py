"""An S3 server on loopback."""

from contextlib import contextmanager

import pytest


@contextmanager
def start_s3_server():
    """Point the AWS variables at a new server, and yield the URI of its one bucket."""
    from moto.server import ThreadedMotoServer
    from pyarrow.fs import S3FileSystem

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = "http://{}:{}".format(*server.get_host_and_port())
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", endpoint)
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            monkeypatch.setenv(name, "test")
        client = S3FileSystem(
            region="us-east-1", endpoint_override=endpoint, allow_bucket_creation=True
        )
        client.create_dir("runs")
        try:
            yield "s3://runs"
        finally:
            server.stop()
