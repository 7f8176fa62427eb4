"""A mock of S3's HTTP API on loopback, with one bucket in memory, for pyarrow's real client."""

import hashlib
import io
import itertools
import re
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape, unescape

ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "tester",
    "AWS_SECRET_ACCESS_KEY": "tester",
    "AWS_EC2_METADATA_DISABLED": "true",
}


class MockS3(ThreadingHTTPServer):
    """`objects` maps keys to (content, mtime). `history` has a snapshot of it after each write."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.objects, self.uploads, self.history = {}, {}, []
        self.is_write_denied = lambda key: False
        self.lock, self.upload_ids = threading.Lock(), itertools.count()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def get_uri(self, key):
        endpoint = f"127.0.0.1:{self.server_port}"
        return f"s3://bucket/{key}?endpoint_override={endpoint}&scheme=http&region=us-east-1"

    def put_object(self, key, content):
        self.objects[key] = (content, int(time.time()))


def select_files(objects, prefix):
    """Return the content of each object below `prefix` that is not hidden, by relative name."""
    names = {key.removeprefix(prefix): key for key in objects if key.startswith(prefix)}
    return {
        name: objects[key][0] for name, key in names.items() if not re.search(r"(^|/)(\.|$)", name)
    }


def _read_chunks(stream):
    chunks = []
    while size := int(stream.readline().partition(b";")[0], 16):
        chunks.append(stream.read(size))
        stream.readline()
    # Skip the trailers.
    while stream.readline().strip():
        pass
    return b"".join(chunks)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_request(self):
        url = urlsplit(self.path)
        key = unquote(url.path).removeprefix("/bucket").removeprefix("/")
        query = dict(parse_qsl(url.query, keep_blank_values=True))
        if self.headers.get("Transfer-Encoding") == "chunked":
            body = _read_chunks(self.rfile)
        else:
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if "aws-chunked" in self.headers.get("Content-Encoding", ""):
            body = _read_chunks(io.BytesIO(body))
        with self.server.lock:
            if self.command in ("GET", "HEAD"):
                response = self.read_object(key) if key else self.list_objects(query)
            elif self.server.is_write_denied(key):
                response = 403, b"<Error><Code>AccessDenied</Code></Error>", {}
            else:
                response = 200, self.modify_objects(key, query, body).encode(), {}
                self.server.history.append(dict(self.server.objects))
        status, content, headers = response
        self.send_response(status)
        headers |= {"Content-Length": len(content), "ETag": hashlib.md5(content).hexdigest()}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = handle_request

    def log_message(self, *_):
        pass

    def read_object(self, key):
        if key not in self.server.objects:
            return 404, b"<Error><Code>NoSuchKey</Code></Error>", {}
        content, mtime = self.server.objects[key]
        if match := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            content = content[int(match[1]) : int(match[2]) + 1]
        return 200, content, {"Last-Modified": formatdate(mtime, usegmt=True)}

    def list_objects(self, query):
        prefix, entries = query.get("prefix", ""), {}
        for key, (content, mtime) in sorted(self.server.objects.items()):
            if not key.startswith(prefix):
                continue
            child, separator, _ = key.removeprefix(prefix).partition("/")
            if separator and query.get("delimiter"):
                entry = (
                    f"<CommonPrefixes><Prefix>{escape(prefix + child)}/</Prefix></CommonPrefixes>"
                )
            else:
                timestamp = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(mtime))
                entry = (
                    f"<Contents><Key>{escape(key)}</Key><Size>{len(content)}</Size>"
                    f"<LastModified>{timestamp}</LastModified></Contents>"
                )
            entries[entry] = None
        listing = f"<KeyCount>{len(entries)}</KeyCount>{''.join(entries)}"
        return 200, f"<ListBucketResult>{listing}</ListBucketResult>".encode(), {}

    def modify_objects(self, key, query, body):
        server = self.server
        if "delete" in query:
            for name in re.findall(r"<Key>(.*?)</Key>", body.decode()):
                server.objects.pop(unescape(name), None)
        elif "uploads" in query:
            upload_id = str(next(server.upload_ids))
            server.uploads[upload_id] = {}
            return f"<Result><UploadId>{upload_id}</UploadId></Result>"
        elif "partNumber" in query:
            server.uploads[query["uploadId"]][int(query["partNumber"])] = body
            return ""
        elif "uploadId" in query:
            parts = server.uploads.pop(query["uploadId"])
            if self.command == "POST":
                server.put_object(key, b"".join(parts[number] for number in sorted(parts)))
            return "<CompleteMultipartUploadResult></CompleteMultipartUploadResult>"
        elif self.command == "DELETE":
            server.objects.pop(key, None)
        elif not key:
            return ""
        elif source := self.headers.get("x-amz-copy-source"):
            server.put_object(key, server.objects[unquote(source).partition("bucket/")[2]][0])
            return "<CopyObjectResult></CopyObjectResult>"
        else:
            server.put_object(key, body)
        return ""
