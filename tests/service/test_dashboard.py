"""The dashboard without a browser or a worker: signing in, scopes, escaping, and its figures."""

import html
import io
import json
import re
import time
import zipfile
from types import SimpleNamespace

import httpx
import pytest
from pydantic import SecretStr
from sqlalchemy import insert, update

from opforge.errors import InputError
from opforge.manifest import RefusedNode, Report
from ops.catalogue import describe_ops
from ops.dimension_ranges import without_max
from ops.opsets import first_opset_with
from ops.plugins import load_registry
from service.api.cookies import CSRF_HEADER, SIGN_IN
from service.api.errors import not_found
from service.dashboard.advice import in_page_words
from service.dashboard.charts import chart
from service.dashboard.op_forms import form_of_onnx
from service.dashboard.pages.jobs import Entry, stages_of
from service.dashboard.reports import verdict_of
from service.settings import Settings
from service.store import history, housekeeping, jobs
from service.store.database import connect, migrate
from service.store.models import Artifact, Job, Sample, SignIn, Token
from tests.support.in_process import serving
from tests.support.running import exp_of
from tests.support.storing import MANIFEST, add_artifact, write_blob
from workers.graph.open_shapes import OpenShapes
from workers.graph.refusals import NodesRefused
from workers.graph.types import TensorType

ADMIN = "a long admin token, with spaces & é"
MARKUP = '"><img src=x onerror=alert(1)>'
PAGES = ["/", *(f"/dashboard/{name}" for name in ("compile", "convert", "jobs", "cache", "tokens"))]


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    settings = Settings(home=tmp_path_factory.mktemp("home"), admin_token=ADMIN)
    migrate(engine := connect(settings.database_url))
    with serving(settings, engine) as port:
        yield SimpleNamespace(url=f"http://127.0.0.1:{port}", settings=settings, engine=engine)
    engine.dispose()


def visitor(app, **options):
    # Loading the certificates would take longer than a test.
    return httpx.Client(base_url=app.url, verify=False, timeout=150, **options)


def sign_in(app, token, **fields):
    client = visitor(app)
    guard = re.search(r'name="csrf_token" value="(\w+)"', client.get("/sign-in").text)[1]
    return client, client.post("/sign-in", data={"token": token, "csrf_token": guard, **fields})


def signed_in(app, token=ADMIN):
    client = sign_in(app, token)[0]
    client.headers[CSRF_HEADER] = re.search(r'name="csrf-token" content="(\w+)"', client.get("/docs").text)[1]
    return client


def new_token(app, scope, name="ci"):
    return signed_in(app).post("/tokens", json={"name": name, "scopes": [scope]}).json()


def change(app, statement):
    with app.engine.begin() as connection:
        connection.execute(statement)


def test_a_stranger_gets_only_the_sign_in_page_and_the_reference(app):
    stranger = visitor(app)
    for path in (*PAGES, "/dashboard/jobs/x", "/dashboard/artifacts/x", "/dashboard/artifacts/x/code?name=a"):
        assert stranger.get(path).headers["location"].startswith("/sign-in"), path
    for path in ("/sign-in", "/docs"):
        page = stranger.get(path)
        assert "default-src 'none'; script-src 'self';" in page.headers["content-security-policy"]
        for address in re.findall(r'<(?:script|link|img)[^>]*(?:src|href)="([^"]*)"', page.text):
            assert address.startswith("/static/") and stranger.head(address).status_code == 200


def test_the_cookie_is_guarded_and_is_not_the_token(app):
    client, reply = sign_in(app, f" {ADMIN}\n", next="/dashboard/cache?op=exp")
    assert reply.headers["location"] == "/dashboard/cache?op=exp"
    assert {"httponly", "samesite=lax"} <= set(reply.headers["set-cookie"].lower().split("; "))
    assert visitor(app).get("/jobs", headers={"Authorization": f"Bearer {client.cookies[SIGN_IN]}"}).is_client_error
    assert client.get("/jobs").status_code == 200
    behind_tls = client.get("/sign-in", headers={"X-Forwarded-Proto": "https"})
    assert "Secure" in behind_tls.headers["set-cookie"]


@pytest.mark.parametrize("place", ["//example.com", "https://example.com/dashboard/", "/\\example.com"])
def test_signing_in_leads_only_to_our_pages(app, place):
    assert sign_in(app, ADMIN, next=place)[1].headers["location"] == "/"


def test_a_bad_sign_in_says_why(app):
    for token, fields, status, cause in (("wrong", {}, 401, "unknown"), (ADMIN, {"csrf_token": "0"}, 403, "reload")):
        client, reply = sign_in(app, token, **fields)
        assert (reply.status_code, SIGN_IN in client.cookies) == (status, False) and cause in reply.text
    assert sign_in(app, "x" * 20_000)[1].status_code == 413


def test_a_change_needs_this_sign_ins_csrf_token(app):
    client, spec = signed_in(app), {"name": "forged", "scopes": ["admin"]}
    others = signed_in(app).headers[CSRF_HEADER]
    for headers in ({CSRF_HEADER: ""}, {CSRF_HEADER: others}, {"Sec-Fetch-Site": "same-site"}):
        assert client.post("/tokens", json=spec, headers=headers).json()["error"]["code"] == "bad_csrf_token"
    assert client.post("/sign-out").status_code == 403
    assert "forged" not in client.get("/tokens").text


def test_scopes_apply(app):
    for scope, statuses in (("read", (403, 403, 403)), ("build", (200, 403, 202)), ("admin", (200, 200, 202))):
        client = signed_in(app, new_token(app, scope)["token"])
        replies = (
            client.get("/dashboard/convert"),
            client.get("/dashboard/tokens"),
            client.post("/compile", json=exp_of(3)),
        )
        assert tuple(reply.status_code for reply in replies) == statuses
        assert ('href="/dashboard/tokens"' in client.get("/").text) == (scope == "admin")


@pytest.mark.parametrize("cause", ["revoked", "token expired", "sign-in expired", "signed out", "new admin token"])
def test_a_sign_in_ends(app, cause, monkeypatch):
    token = new_token(app, "admin")
    client = signed_in(app, ADMIN if cause == "new admin token" else token["token"])
    cookie, guard = client.cookies[SIGN_IN], {"csrf_token": client.headers[CSRF_HEADER]}
    assert client.get("/").status_code == 200
    {
        "revoked": lambda: client.delete(f"/tokens/{token['id']}"),
        "token expired": lambda: change(app, update(Token).filter_by(id=token["id"]).values(expires_at=1)),
        "sign-in expired": lambda: change(app, update(SignIn).values(expires_at=1)),
        "signed out": lambda: client.post("/sign-out", data=guard),
        "new admin token": lambda: monkeypatch.setattr(app.settings, "admin_token", SecretStr("n" * 20)),
    }[cause]()
    kept = visitor(app, cookies={SIGN_IN: cookie})
    assert (kept.get("/").status_code, kept.get("/jobs").status_code) == (303, 401)


def test_users_text_stays_text(app):
    client = signed_in(app, new_token(app, "admin", MARKUP)["token"])
    source = f"def f(x):\n    '''</textarea>{MARKUP}'''\n    return x\n"
    client.put("/ops/mine", json={"source": source})
    job_id = client.post("/compile", json={"source": source, "inputs": [{"shape": [2]}]}).json()["id"]
    with app.engine.begin() as connection:
        jobs.append_log(connection, job_id, MARKUP)
        nodes = [dict.fromkeys(("name", "type", "reason"), MARKUP)]
        jobs.end(connection, Job.id == job_id, "failed", InputError("unsupported_ops", MARKUP, {"nodes": nodes}))
    asked = [f"/dashboard/cache?{key}={MARKUP}" for key in ("name", "shape", "target")]
    for path in (*PAGES, *asked, f"/dashboard/jobs/{job_id}", f"/dashboard/compile?job={job_id}"):
        page = client.get(path).text
        assert "<img src=x" not in page and MARKUP in html.unescape(page), path


@pytest.mark.parametrize(
    ("path", "status"),
    [
        *(
            (f"/dashboard/{path}", 404)
            for path in ("nope", "jobs/x", "artifacts/%00", "compile?op=expp", "compile?job=x")
        ),
        *(
            (path, 422)
            for path in ("/?span=year", "/dashboard/cache?shape=big", "/dashboard/compile?op=onnx.Mish&opset=9")
        ),
    ],
)
def test_a_bad_address_gets_a_page(app, path, status):
    reply = signed_in(app).get(path)
    assert reply.status_code == status and "Sign out" in reply.text


def test_every_op_has_a_form(app):
    client = signed_in(app)
    for entry in describe_ops(load_registry()):
        if "inputs" not in entry:
            op_type = entry["name"].removeprefix("onnx.")
            form = form_of_onnx(op_type, first_opset_with(op_type))
            assert json.dumps(form.as_json(), allow_nan=False), op_type
            assert [each.usual_dtype for each in form.inputs] or op_type.startswith(("Constant", "Random")), op_type
    attrs = client.post("/dashboard/compile/fields", json={"op": "custom_Reduction"}).json()["attrs"]
    assert [each["name"] for each in attrs] == ["operation", "axis", "coeff"]
    assert attrs[0]["choices"] == ["SUM", "ASUM", "SUMSQ", "MEAN"]


def test_advice_is_in_the_pages_words():
    sizes = {"x": TensorType("float32", (None, 3, None, None))}
    node = RefusedNode(name="n", type="Odd", code="unsupported_ops", reason="it is odd")
    errors = {
        'input "x" has the dynamic dimensions 0, 2, 3; give its shape; or, to keep them dynamic, give each a max': (
            OpenShapes(sizes, dims=[])
        ),
        'dims: there is no max for "n"; fill in each one\'s largest size': without_max(["n"], {}),
        '9 nodes cannot be converted: "n" (Odd): it is odd': NodesRefused([node] * 9),
        "there is no such artifact; the Cache page lists them": not_found("artifact"),
    }
    assert [in_page_words(error.message) for error in errors.values()] == list(errors)


@pytest.mark.parametrize(
    ("problems", "verdict"),
    [
        ({}, "all converts"),
        ({"native": OpenShapes({"x": TensorType("float32", (None,))}, dims=[]).message}, "needs sizes"),
        ({"native": "it unrolls to too many passes"}, "found faults"),
    ],
)
def test_a_check_is_known_by_what_it_found(problems, verdict):
    report = Report(format="onnx", converts={"native": not problems}, nodes=[], problems=problems, node_types={})
    assert verdict_of(report)[0] == verdict


def test_artifacts_with_no_graph_profile_or_accuracy_are_shown_and_compared(app):
    with zipfile.ZipFile(bundle := io.BytesIO(), "w") as archive:
        archive.writestr("manifest.json", "{}")
    content, ids = write_blob(app.engine, bundle.getvalue()), [add_artifact(app.engine, key).id for key in "ab"]
    for each, source in zip(ids, ("same\n", f"{MARKUP}\n"), strict=True):
        request = {"source": source, "attrs": {MARKUP: len(source)}, "dims": {} if each == ids[1] else 3}
        manifest = MANIFEST.model_copy(update={"request": request}).model_dump_json(exclude_none=True)
        change(app, update(Artifact).filter_by(id=each).values(manifest=manifest, **vars(content)))
    client = signed_in(app)
    for path in (f"artifacts/{ids[1]}", "artifacts/{}/compare/{}".format(*ids), f"cache?compare={ids[0]}", "jobs"):
        page = client.get(f"/dashboard/{path}").raise_for_status().text
        assert "<img src=x" not in page and 'id="graph"' not in page, path
    compared = html.unescape(client.get("/dashboard/artifacts/{}/compare/{}".format(*ids)).text)
    assert "-same" in compared and f"attrs.{MARKUP}" in compared
    assert client.get(f"/dashboard/artifacts/{ids[0]}/compare/none").status_code == 404
    assert client.get(f"/dashboard/convert?artifact={ids[0]}").status_code == 404


@pytest.mark.parametrize(
    ("status", "events", "file", "reached"),
    [
        ("queued", "compile begins,read begins", None, "queue"),
        ("running", "compile begins,read begins", None, "read"),
        ("running", "compile begins,read begins,read: 1 s", None, "compile"),
        ("failed", "compile begins,read begins,read: 1 s,compile: 0 s", "a.onnx", "read"),
        ("running", "compile begins,read begins,read: 1 s,link begins,verify begins,link begins", None, "verify"),
    ],
)
def test_the_stage_is_read_from_the_last_attempt(status, events, file, reached):
    error = file and f'{{"code": "bad_model", "details": {{"file": "{file}"}}}}'
    job = {"kind": "convert", "status": status, "cached": False, "attempts": 2, "error": error}
    log = "attempt 1, on a\n 1.00 s  stage pack begins\nattempt 2, on b\n"
    log += "".join(f"   0.10 s  stage {event}\n" for event in events.split(","))
    assert [name for name, state in stages_of(Entry(job, None, {}, 0), log).items() if state == status] == [reached]


@pytest.mark.parametrize(("last", "state"), [("passed", "done"), ("not_run", "skipped")])
def test_only_the_last_verification_in_a_log_counts(last, state):
    job = {"kind": "compile", "status": "running", "cached": False, "attempts": 1, "error": None}
    log = f" 1 s  verification not_run: off\n 2 s  verification {last}: so\n 3 s  stage pack begins\n"
    assert stages_of(Entry(job, None, {}, 0), log)["verify"] == state


def test_history_gives_each_period_what_happened_in_it(engine, monkeypatch):
    monkeypatch.setattr(history, "_minute", lambda _: 6025)
    artifact, names = add_artifact(engine, "key"), ("minute", *history.TOTALS, *history.LEVELS)
    rows = [(5000, 1, 0, 5, 9, 9, 9), (6001, 2, 0, 7, 4, 1, 1), (6009, 2, 1, 7, 1, 2, 1)]
    with engine.begin() as connection:
        connection.execute(insert(Sample).values(project="*"), [dict(zip(names, row, strict=True)) for row in rows])
        connection.execute(update(Artifact).values(build_seconds=2.5))
        for _ in range(6):
            jobs.record_hit(connection, "default", "compile", "key", artifact.id, None)
    housekeeping.count_hits(engine)
    for _ in range(2):
        history.Recorder(engine).record()
    with engine.connect() as connection:
        periods = history.periods(connection, "*", 10, 3)
    wanted = [(360_000, 1, 1, 2, 4, 2, 1), (360_600,), (361_200, 4, 0, 8, 0, 0, 0)]
    assert periods == [history.Period(*each) for each in wanted]
    drawn = chart(periods, {"hits": "Hits", "misses": "Misses"})
    assert (drawn.top, drawn.columns[0].bars) == ("4", [(75, 25), (50, 25)])


def test_the_overview_shows_the_rate_over_its_span(app):
    minute, levels = int(time.time() // 60), dict.fromkeys(history.LEVELS, 0)
    for age, hits, misses in ((200, 0, 0), (100, 0, 4), (1, 3, 5)):
        sample = {"minute": minute - age, "hits": hits, "misses": misses, "saved_seconds": 30 * hits}
        change(app, insert(Sample).values(sample | levels | {"project": "*"}))
    client = signed_in(app)
    for span, rate in (("hour", "75%"), ("day", "37%")):
        figures = re.findall(r'class="figure">(.*?) <', client.get(f"/?span={span}").text)
        assert figures[:2] == [rate, "1.5\N{NBSP}min"]
