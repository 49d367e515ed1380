"""Run the commands in this process, and stand in for a service."""

import hashlib
import io
import json
import shlex
import zipfile
from functools import cache

import httpx
from typer.testing import CliRunner

from opforge import Client
from opforge.cli import application

_application = cache(application)


def command(line, status=0):
    result = CliRunner().invoke(_application(), shlex.split(line), catch_exceptions=False)
    assert result.exit_code == status, result.stdout + result.stderr
    return result


def json_of(line, status=0):
    return json.loads(command(f"{line} --json", status).stdout)


def zipped(files):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    return data.getvalue()


def job_of(bundle=b"", status="succeeded", **fields):
    artifact = {"id": "a", "name": "net", "sha256": hashlib.sha256(bundle).hexdigest(), "size": len(bundle)}
    done = {"artifact": artifact | {"manifest": {}}} if status == "succeeded" else {}
    return {"id": "j", "kind": "compile", "status": status, "cached": False, **done, **fields}


def refusal(status, code="fault", headers=None, **details):
    return httpx.Response(status, json={"error": {"code": code, "message": code, "details": details}}, headers=headers)


def scripted(*replies, **options):
    """A client that gets these in turn, and the requests that it sent. Bytes are a download, and a dict is JSON."""
    sent, pending = [], list(replies)

    def answer(request):
        sent.append(request)
        reply = pending.pop(0)
        if isinstance(reply, Exception):
            raise reply
        if isinstance(reply, httpx.Response):
            return reply
        return httpx.Response(200, content=reply) if isinstance(reply, bytes) else httpx.Response(200, json=reply)

    return Client("http://service.invalid", "secret", transport=httpx.MockTransport(answer), **options), sent
