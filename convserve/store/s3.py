"""The few calls that a store makes to S3. They go through boto3, since PyArrow has no conditional write."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote

from convserve.errors import InputError, missing_extra

# PyArrow spells them so, and one URI suits data and store.
OPTIONS = ("endpoint_override", "scheme", "region", "tls_ca_file_path")
LOST_RACE = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey")


class S3Error(Exception):
    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code


class S3:
    """The files under s3://[KEY:SECRET@]BUCKET/PREFIX[?OPTIONS]. `str()` leaves out the keys and the options."""

    def __init__(self, uri: str) -> None:
        if not uri.startswith("s3://"):
            raise InputError(
                f"A store is a folder or s3://BUCKET/PREFIX, and this one starts with {uri.partition('/')[0]}/. "
                "In Python, pass a URI as a string, not as a Path."
            )
        keys, _, address = uri.removeprefix("s3://").rpartition("@")
        address, _, query = address.partition("?")
        self._bucket, _, prefix = address.partition("/")
        self._uri, self._prefix = uri, "".join(f"{part}/" for part in unquote(prefix).split("/") if part)
        options = dict(parse_qsl(query))
        key, _, secret = map(unquote, keys.partition(":"))
        if not self._bucket or ":" in self._bucket or options.keys() - set(OPTIONS) or bool(key) != bool(secret):
            raise InputError(
                f"Write the store as s3://[KEY:SECRET@]BUCKET/PREFIX, with no options but {', '.join(OPTIONS)}, "
                "and with %40 for an @ in the prefix."
            )
        endpoint = options.get("endpoint_override")
        if endpoint and "://" not in endpoint:
            endpoint = f"{options.get('scheme', 'https')}://{endpoint}"
        try:
            import boto3
            from botocore.config import Config
        except ImportError:
            raise missing_extra("A store in S3", "s3") from None
        try:
            with self._calling():
                self._client = boto3.Session(key or None, secret or None, region_name=options.get("region")).client(
                    "s3",
                    endpoint_url=endpoint,
                    verify=options.get("tls_ca_file_path"),
                    config=Config(connect_timeout=3, read_timeout=20, retries={"mode": "standard", "max_attempts": 1}),
                )
        except (S3Error, ValueError) as error:
            raise InputError(f"Cannot open the store, {self}: {error}") from None
        self.endpoint: str = self._client.meta.endpoint_url

    def __str__(self) -> str:
        return f"s3://{self._bucket}/{self._prefix}".rstrip("/")

    def __reduce__(self) -> tuple[type["S3"], tuple[str]]:
        """A bundle carries this to other processes, and a client cannot be pickled."""
        return S3, (self._uri,)

    def tags(self) -> dict[str, str]:
        with self._calling():
            pages = self._client.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=self._prefix)
            files = [file for page in pages for file in page.get("Contents", [])]
        return {file["Key"].removeprefix(self._prefix): file["ETag"] for file in files}

    def get(self, path: str) -> tuple[bytes | None, str]:
        """Return the content and its ETag, or None and "" if there is no such file."""
        try:
            with self._calling():
                reply = self._client.get_object(**self._object(path))
                return reply["Body"].read(), reply["ETag"]
        except S3Error as error:
            if error.code == "NoSuchKey":
                return None, ""
            raise

    def put(self, path: str, content: bytes, **condition: str) -> None:
        with self._calling():
            self._client.put_object(**self._object(path), Body=content, **condition)

    def upload(self, path: str, file: Path) -> None:
        """A large file goes in parts."""
        with self._calling(), file.open("rb") as content:
            self._client.upload_fileobj(content, **self._object(path))

    def put_if(self, path: str, content: bytes, tag: str | None) -> bool:
        """Write only if the file still has this ETag or, with None, is still missing."""
        try:
            self.put(path, content, **({"IfMatch": tag} if tag else {"IfNoneMatch": "*"}))
        except S3Error as error:
            if error.code in LOST_RACE:
                return False
            raise
        return True

    def delete(self, path: str) -> None:
        with self._calling():
            self._client.delete_object(**self._object(path))

    def _object(self, path: str) -> dict[str, Any]:
        return {"Bucket": self._bucket, "Key": self._prefix + path}

    @contextmanager
    def _calling(self) -> Iterator[None]:
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            yield
        except ClientError as error:  # Its message may quote the key, so only its code is shown.
            code = error.response.get("Error", {}).get("Code", "")
            raise S3Error(f"S3 answered {code}.", code) from None
        except BotoCoreError as error:
            raise S3Error(f"{str(error).rstrip('.')}.") from None
