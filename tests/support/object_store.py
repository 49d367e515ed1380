"""SeaweedFS as an S3 store, on free ports of loopback."""

import itertools
import json
import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import boto3
import pytest
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tests.support.servers import _Daemon, free_port
from tests.support.waiting import eventually

# .ci/run installs it there.
WEED = shutil.which("weed") or shutil.which("weed", path=Path(__file__).parents[2] / "build/seaweedfs/bin")
KEY, SECRET = "TESTKEYOFOPFORGE", "a-secret-that-must-not-leak"
# The library must find no other credentials, and ask no metadata service for some.
ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "NO_PROXY": "127.0.0.1",
    "no_proxy": "127.0.0.1",
}
READER = {"AWS_ACCESS_KEY_ID": "TESTKEYTHATREADS", "AWS_SECRET_ACCESS_KEY": "another-secret"}


class SeaweedFS(_Daemon):
    def __init__(self) -> None:
        super().__init__()
        self.endpoint, self._numbers = f"http://127.0.0.1:{self.port}", itertools.count()
        keys = {"all": (KEY, SECRET, ["Admin"]), "reader": (*READER.values(), ["Read", "List"])}
        identities = [
            {"name": name, "credentials": [{"accessKey": key, "secretKey": secret}], "actions": actions}
            for name, (key, secret, actions) in keys.items()
        ]
        (self.folder / "s3.json").write_text(json.dumps({"identities": identities}))
        self._ports = ports = {self.port}
        while len(ports) < 8:
            ports.add(free_port())
        names = [
            "s3.port.grpc",
            *(f"{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")),
        ]
        flags = dict(zip(names, ports - {self.port}, strict=True)) | {"s3.port": self.port, "s3.port.iceberg": 0}
        flags |= {"ip": "127.0.0.1", "ip.bind": "127.0.0.1", "master.telemetry": "false", "master.peers": "none"}
        flags |= {
            "dir": self.folder,
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 100,
            "volume.minFreeSpace": "1MiB",
        }
        flags |= {"s3": "true", "s3.config": "s3.json", "s3.localSocket": "s3.sock", "filer.localSocket": "filer.sock"}
        self._command = [WEED, "server", *(f"-{name}={value}" for name, value in flags.items())]
        config = Config(retries={"total_max_attempts": 1}, proxies={}, read_timeout=20)
        session = boto3.Session(KEY, SECRET, region_name="us-east-1")
        self.client = session.client("s3", endpoint_url=self.endpoint, config=config)

    def start(self) -> None:
        with (self.folder / "log").open("a") as log:
            environment = {"PATH": os.environ["PATH"], "HOME": str(self.folder), "TMPDIR": str(self.folder)}
            self.process = subprocess.Popen(self._command, cwd=self.folder, env=environment, stdout=log, stderr=log)
        eventually(self._takes_writes)

    def _takes_writes(self) -> bool:
        assert self.process.poll() is None, (self.folder / "log").read_text()
        with suppress(BotoCoreError, ClientError):
            if not self.client.list_buckets()["Buckets"]:
                self.client.create_bucket(Bucket="opforge")
            self.client.put_object(Bucket="opforge", Key="probe", Body=b"probe")
            return True
        return False

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        # It puts these there whatever it is told.
        for port in self._ports:
            for path in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                path.unlink()

    def new_place(self) -> "Place":
        return Place(self, f"team/{next(self._numbers)}")


class Place:
    """An empty prefix of the bucket. Keys are relative to it."""

    def __init__(self, server: SeaweedFS, prefix: str) -> None:
        self.server, self.prefix, self._client = server, prefix, server.client
        self.url = f"s3://opforge/{prefix}?endpoint={server.endpoint}"
        self.settings = ENVIRONMENT | {"OPFORGE_BLOB_URL": self.url}

    def at(self, key: str) -> dict[str, str]:
        return {"Bucket": "opforge", "Key": f"{self.prefix}/{key}"}

    def keys(self, markers: bool = False) -> set[str]:
        pages = self._client.get_paginator("list_objects_v2").paginate(Bucket="opforge", Prefix=f"{self.prefix}/")
        keys = {each["Key"].removeprefix(f"{self.prefix}/") for page in pages for each in page.get("Contents", ())}
        return {key for key in keys if markers or not key.endswith("/owner")}

    def key_of(self, sha256: str) -> str:
        (key,) = (key for key in self.keys() if sha256 in key)
        return key

    def uploads(self) -> set[str]:
        found = self._client.list_multipart_uploads(Bucket="opforge", Prefix=f"{self.prefix}/").get("Uploads", ())
        return {each["Key"].removeprefix(f"{self.prefix}/") for each in found}

    def get(self, key: str) -> bytes:
        return self._client.get_object(**self.at(key))["Body"].read()

    def put(self, key: str, data: bytes) -> None:
        self._client.put_object(**self.at(key), Body=data)

    def delete(self, key: str) -> None:
        self._client.delete_object(**self.at(key))

    def begin_upload(self, key: str) -> None:
        self._client.create_multipart_upload(**self.at(key))


@pytest.fixture(scope="session")
def seaweedfs():
    if not WEED:
        pytest.skip("needs SeaweedFS's weed")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in ENVIRONMENT.items():
            patch.setenv(name, value)
        with SeaweedFS() as server:
            yield server


@pytest.fixture
def place(seaweedfs):
    return seaweedfs.new_place()
