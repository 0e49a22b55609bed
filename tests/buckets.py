"""A real S3 server, MinIO, on loopback, and a proxy that can delay or refuse what is sent to it."""

import http.client
import json
import os
import subprocess
import threading
import uuid
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import boto3
import requests
from support import eventually, free_ports, require

KEY, SECRET = "tester", "hu/sh-hu/sh"
VARIABLES = {
    "AWS_ACCESS_KEY_ID": KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


@dataclass
class Bucket:
    port: int
    name: str

    def uri(self, path="", port=None, keys=f"{KEY}:{SECRET}@"):
        options = f"endpoint_override=127.0.0.1:{port or self.port}&scheme=http&region=us-east-1"
        return f"s3://{keys}{self.name}/{path}?{options}"

    def client(self, service="s3"):
        session = boto3.Session(KEY, SECRET, region_name="us-east-1")
        return closing(session.client(service, endpoint_url=f"http://127.0.0.1:{self.port}"))

    def fill(self, files):
        with self.client() as s3:
            for path, content in files.items():
                s3.put_object(Bucket=self.name, Key=path, Body=content)

    def read(self, path):
        with self.client() as s3:
            return s3.get_object(Bucket=self.name, Key=path)["Body"].read()

    def paths(self):
        with self.client() as s3:
            return [file["Key"] for file in s3.list_objects_v2(Bucket=self.name).get("Contents", [])]

    def variables_allowing(self, *actions):
        """Keys that have only these rights."""
        rule = {"Effect": "Allow", "Action": [f"s3:{action}" for action in actions], "Resource": ["arn:aws:s3:::*"]}
        policy = json.dumps({"Version": "2012-10-17", "Statement": [rule]})
        with self.client("sts") as sts:
            role = sts.assume_role(RoleArn="arn:minio:iam:::role/any", RoleSessionName="test", Policy=policy)
        names = {
            "ACCESS_KEY_ID": "AccessKeyId",
            "SECRET_ACCESS_KEY": "SecretAccessKey",
            "SESSION_TOKEN": "SessionToken",
        }
        return {f"AWS_{variable}": role["Credentials"][field] for variable, field in names.items()}


def new_bucket(port):
    bucket = Bucket(port, uuid.uuid4().hex)
    with bucket.client() as s3:
        s3.create_bucket(Bucket=bucket.name)
    return bucket


@contextmanager
def minio(folder):
    """Yields its port."""
    require("minio")
    port = free_ports(1)
    settings = {"ROOT_USER": KEY, "ROOT_PASSWORD": SECRET, "BROWSER": "off", "UPDATE": "off", "CALLHOME_ENABLE": "off"}
    env = os.environ | {f"MINIO_{name}": value for name, value in settings.items()} | {"HOME": str(folder)}

    def is_ready():
        with suppress(requests.ConnectionError):
            return requests.get(f"http://127.0.0.1:{port}/minio/health/cluster").ok

    command = ["minio", "server", "--quiet", "--address", f"127.0.0.1:{port}", folder / "data"]
    with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL) as process:
        try:
            eventually(is_ready)
            yield port
        finally:
            process.kill()


@contextmanager
def proxy(port, refusal):
    """Yields its own port. `refusal(method, target)` may wait, and returns the code of an S3 error or nothing."""

    class Forwarder(BaseHTTPRequestHandler):
        def forward(self):
            if self.headers.get("expect"):  # The client would wait a second for this.
                self.wfile.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            if code := refusal(self.command, self.path):
                status, headers, content = 400, [], f"<Error><Code>{code}</Code></Error>".encode()
            else:
                with closing(http.client.HTTPConnection("127.0.0.1", port)) as upstream:
                    upstream.request(self.command, self.path, body, self.headers)
                    reply = upstream.getresponse()
                    status, headers, content = reply.status, reply.getheaders(), reply.read()
            self.send_response_only(status)
            for name, value in headers:
                if name.lower() != "transfer-encoding":
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Forwarder) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
