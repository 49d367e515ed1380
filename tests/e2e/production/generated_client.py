"""A user's program for the package `opforge_api`, which is generated from the OpenAPI document.

It runs in the generator's environment, with the URL, a token and an ONNX file as its arguments.
"""

import hashlib
import sys
from pathlib import Path

from opforge_api import AuthenticatedClient
from opforge_api.api.artifacts import get_bundle, list_artifacts
from opforge_api.api.builds import compile_op, convert_model
from opforge_api.api.catalogue import list_formats, list_ops, list_targets, save_op
from opforge_api.api.jobs import get_job, get_job_log
from opforge_api.api.projects import list_events, set_quota
from opforge_api.api.status import list_workers
from opforge_api.api.tokens import create_token
from opforge_api.models import (
    ConvertModelBody,
    ConvertOptions,
    ConvertOptionsTo,
    ErrorReply,
    Job,
    OpInput,
    OpSpec,
    QuotaSpec,
    Report,
    SavedOpSpec,
    TokenSpec,
    TokenSpecScopesItem,
)
from opforge_api.types import File

url, secret, model_path = sys.argv[1:]
admin = AuthenticatedClient(url, secret, raise_on_unexpected_status=True)
made = create_token.sync(client=admin, body=TokenSpec("ci", [TokenSpecScopesItem.BUILD], project="generated"))
assert set_quota.sync("generated", client=admin, body=QuotaSpec("1GiB")).quota_bytes == 2**30
client = AuthenticatedClient(url, made.token, raise_on_unexpected_status=True)

assert save_op.sync("twice", client=client, body=SavedOpSpec("def twice(x):\n    return 2 * x\n")).saved
queued = compile_op.sync_detailed(client=client, body=OpSpec(op="twice", inputs=[OpInput(shape=[8, 128])]))
assert queued.status_code == 202
job = get_job.sync(queued.parsed.id, client=client, wait=120)
assert job.artifact.manifest.outputs[0].shape == [8, 128]
assert job.finished_at > job.created_at
bundle = get_bundle.sync(job.artifact.id, client=client)
assert hashlib.sha256(bundle.payload.read()).hexdigest() == job.artifact.sha256
assert "attempt 1" in get_job_log.sync(job.id, client=client)
assert [each.id for each in list_artifacts.sync(client=client, shape=["8x128"]).items] == [job.artifact.id]


def convert(path, to):
    with Path(path).open("rb") as file:
        body = ConvertModelBody(files=[File(file, "net.onnx")], options=ConvertOptions(to=to))
        return convert_model.sync(client=client, body=body, wait=120)


assert convert(model_path, ConvertOptionsTo.ONNX).artifact.manifest.model == "model.onnx"
report = convert(model_path, ConvertOptionsTo.CHECK).result
assert isinstance(report, Report) and report.converts["native"]

failed = convert(__file__, ConvertOptionsTo.NATIVE)
assert isinstance(failed, Job) and failed.error.code == "bad_model"
refused = compile_op.sync(client=client, body=OpSpec(op="expp", inputs=[OpInput(shape=[1])]))
assert isinstance(refused, ErrorReply) and refused.error.code == "unknown_op"
assert list_events.sync(client=client).error.code == "forbidden"
for route in (list_ops, list_targets, list_formats, list_workers, list_events):
    assert route.sync(client=admin).items
print("done")
