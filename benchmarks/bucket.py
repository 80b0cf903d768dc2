"""A Cloud Storage bucket on loopback, for the drill and the tests, which can be made to fail.

The service is the gcp-storage-emulator package, and the clients are the real ones: gcsfs, and
TensorStore, through which Orbax writes arrays. TensorStore reads its address once in a process.
"""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from http.server import ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from gcp_storage_emulator.handlers.buckets import create_bucket
from gcp_storage_emulator.server import RequestHandler
from gcp_storage_emulator.storage import Storage

# The clients then ask no cloud for credentials, for the kind of a bucket, or about this machine.
ANONYMOUS = {
    "FSSPEC_GS_TOKEN": "anon",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    "GCSFS_NO_TELEMETRY": "1",
    "NO_GCE_CHECK": "true",
    "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
    "TENSORSTORE_GCS_BACKEND": "gcs",
}
logging.getLogger("gcp_storage_emulator").setLevel(logging.CRITICAL)  # a 404 is no error


class Bucket(ThreadingHTTPServer):
    url = "gs://emulated"
    request_queue_size = 1024

    def __init__(self) -> None:
        storage = Storage(use_memory_fs=True)
        create_bucket("emulated", storage)
        super().__init__(("127.0.0.1", 0), partial(_Handler, storage))
        self.turn = threading.Lock()  # the emulator serves one request at a time
        self.requests: list[str] = []
        self.refusals = 0  # so many of the next requests get a 503
        self.lost_deletes = 0  # so many deletions are carried out, and then get a 503
        address = f"http://127.0.0.1:{self.server_port}"
        self.environment = ANONYMOUS | {
            "STORAGE_EMULATOR_HOST": address,
            "TENSORSTORE_GCS_HTTP_URL": address,
            "GCE_METADATA_ROOT": address.removeprefix("http://"),
        }

    def handle_error(self, *_: object) -> None:
        """Clients are killed in the middle of requests."""


class _Handler(RequestHandler):
    server: Bucket

    def serve(self) -> None:
        bucket = self.server
        with bucket.turn:
            bucket.requests.append(f"{self.command} {self.path}")
            if bucket.refusals:
                bucket.refusals -= 1
                self.rfile.read(int(self.headers.get("Content-Length", 0)))
                self.send_error(503)
            else:
                getattr(RequestHandler, f"do_{self.command}")(self)

    def send_response(self, code: int, message: str | None = None) -> None:
        if self.command == "DELETE" and code < 300 and self.server.lost_deletes:
            self.server.lost_deletes, code = self.server.lost_deletes - 1, 503
        super().send_response(code, message)
        name = unquote(urlsplit(self.path).path).partition("/o/")[2]
        if self.command == "GET" and code < 300 and name:
            # Cloud Storage sends this, and TensorStore needs it to replace an object.
            stored = self.storage.get_file_obj("emulated", name)
            self.send_header("x-goog-generation", stored["generation"])

    def log_message(self, *_: object) -> None:
        pass

    do_GET = do_POST = do_PUT = do_DELETE = serve


@contextmanager
def emulated_bucket() -> Iterator[Bucket]:
    with Bucket() as bucket:
        threading.Thread(target=bucket.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield bucket
        finally:
            bucket.shutdown()
