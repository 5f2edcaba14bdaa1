"""Fixtures for a disk, an S3 bucket and an FTP server, in which a test can make any call fail.

The servers' libraries are slow to import, so each fixture imports its own.
"""

import builtins
import errno
import io
import logging
import os
import threading
import uuid
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import fsspec
import pytest


class Faults:
    """Decides which calls to the storage fail. No call fails outside `failing`."""

    def __init__(self):
        self._fails, self._calls, self._lock = None, [], threading.Lock()

    def strike(self, call):
        """Records the description of a call, and returns a true value if the call must fail."""
        with self._lock:
            if self._fails is None:
                return False
            self._calls.append(call)
            return self._fails(len(self._calls) - 1, call)

    @contextmanager
    def failing(self, fails):
        """Within the block, a call fails if `fails(number, description)` is true. Calls are numbered from 0.

        For S3, `fails` may return the error code to raise. Yields the list of the calls' descriptions.
        """
        self._fails, self._calls = fails, []
        try:
            yield self._calls
        finally:
            self._fails = None


@pytest.fixture
def faults():
    return Faults()


@pytest.fixture
def disk(faults, tmp_path, monkeypatch):
    """A folder in which any system call that opens, lists or changes files can be made to fail through `faults`."""
    (folder := tmp_path / "disk").mkdir()

    def intercept(module, name):
        call = getattr(module, name)

        def failing(*arguments, **options):
            paths = [Path(f"/proc/self/fd/{arguments[0]}").resolve()] if name == "fsync" else arguments[:2]
            if any(str(path).startswith(str(folder)) for path in paths) and faults.strike(f"{name} {paths}"):
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            return call(*arguments, **options)

        monkeypatch.setattr(module, name, failing)

    for name in ("open", "mkdir", "rename", "replace", "link", "unlink", "rmdir", "scandir", "fsync"):
        intercept(os, name)
    intercept(io, "open")
    intercept(builtins, "open")
    # dpoly swaps two folders atomically through ctypes, which cannot be intercepted here. The swap is
    # therefore reported as unavailable, and dpoly falls back on two renames, which can be.
    monkeypatch.setattr("dpoly.store.replacing._exchanged", lambda *_: False)
    return str(folder)


@pytest.fixture(scope="module")
def moto_server():
    """Runs moto's imitation of S3 on loopback, and points the AWS environment variables at it."""
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, create_backend_app("s3"), threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.port}")
        patch.setenv("AWS_ACCESS_KEY_ID", "dummy")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        # A cached S3 file system would still point at the server of an earlier test module.
        fsspec.get_filesystem_class("s3").clear_instance_cache()
        yield
    server.shutdown()


def _bucket(faults, monkeypatch, answer):
    """Routes every S3 call through `faults` and then to the coroutine `answer`. Returns the URL of a new bucket."""

    async def call(client, operation, arguments):
        what = f"{operation} {arguments.get('Key', arguments.get('Prefix'))}"
        if code := faults.strike(what + " if absent" * ("IfNoneMatch" in arguments)):
            raise _error(code if isinstance(code, str) else "AccessDenied", operation)
        return await answer(client, operation, arguments)

    monkeypatch.setattr("aiobotocore.client.AioBaseClient._make_api_call", call)
    return f"s3://{uuid.uuid4().hex}"


def _error(code, operation):
    from botocore.exceptions import ClientError

    return ClientError({"Error": {"Code": code, "Message": code}}, operation)


@pytest.fixture
def moto(moto_server, faults, monkeypatch):
    """The URL of a new bucket on moto's server, whose calls can be made to fail through `faults`."""
    from aiobotocore.client import AioBaseClient

    url = _bucket(faults, monkeypatch, AioBaseClient._make_api_call)
    fsspec.filesystem("s3").mkdir(url)
    return url


@pytest.fixture
def quick_s3(moto_server, faults, monkeypatch):
    """The URL of a bucket that is kept in a dict, and is reached through the real s3fs. It is 100 times as
    fast as moto.
    """
    objects = {}

    async def answer(client, operation, arguments):
        key = arguments.get("Key")
        if operation == "ListObjectsV2":
            prefix, cut = arguments.get("Prefix", ""), arguments.get("Delimiter")
            keys = sorted(name for name in list(objects) if name.startswith(prefix))
            nested = {name for name in keys if cut and cut in name[len(prefix) :]}
            folders = sorted({name[: name.index(cut, len(prefix)) + 1] for name in nested})
            return {
                "KeyCount": len(keys),
                "Contents": [
                    {"Key": name, "Size": len(objects[name])} for name in keys if name not in nested
                ],
                "CommonPrefixes": [{"Prefix": name} for name in folders],
            }
        if operation in ("DeleteObject", "HeadBucket"):
            objects.pop(key, None)
            return {}
        if operation == "PutObject":
            if "IfNoneMatch" in arguments and key in objects:
                raise _error("PreconditionFailed", operation)
            objects[key] = bytes(arguments["Body"])
            return {}
        if (source := arguments["CopySource"]["Key"] if operation == "CopyObject" else key) not in objects:
            raise _error("NoSuchKey", operation)
        data = objects[key] = objects[source]
        first, last = arguments.get("Range", "bytes=0-").removeprefix("bytes=").split("-")
        stream = io.BytesIO(data[int(first) : int(last) + 1 if last else None])

        async def read(*size):
            return stream.read(*size)

        return {"ContentLength": len(data), "Body": SimpleNamespace(read=read, close=stream.close)}

    return _bucket(faults, monkeypatch, answer)


@pytest.fixture
def ftp(faults, tmp_path):
    """The URL of an FTP server, which can rename files but cannot copy them. `faults` can fail uploads and renames."""
    from pyftpdlib.authorizers import DummyAuthorizer
    from pyftpdlib.handlers import FTPHandler
    from pyftpdlib.ioloop import IOLoop
    from pyftpdlib.servers import FTPServer

    class Handler(FTPHandler):
        authorizer = DummyAuthorizer()

        def process_command(self, command, *arguments, **options):
            if command in ("STOR", "RNTO") and faults.strike(command):
                return self.respond("550 Refused.")
            return super().process_command(command, *arguments, **options)

    def serve():
        while not stopped.is_set():
            server.serve_forever(0.01, blocking=False, handle_exit=False)
        server.close_all()

    (folder := tmp_path / "ftp").mkdir()
    Handler.authorizer.add_user("dummy", "dummy", str(folder), perm="elradfmw")
    server, stopped = FTPServer(("127.0.0.1", 0), Handler, IOLoop()), threading.Event()
    (thread := threading.Thread(target=serve, daemon=True)).start()
    yield f"ftp://dummy:dummy@127.0.0.1:{server.address[1]}"
    stopped.set()
    thread.join()
