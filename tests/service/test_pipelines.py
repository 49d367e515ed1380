"""Pipelines through the real service: routes, shapes, the client and the command."""

import io
import json
import subprocess
import zipfile

import numpy as np
import pytest
import yaml

import opforge
from benchmarks.ocr_cases import run, warm_up
from tests.support.pipelines import store
from tests.support.running import OPFORGE, Server, descendants, is_alive, kill
from tests.support.waiting import eventually
from tests.workers.pipelines import test_pipeline_retrieval as retrieval
from tests.workers.pipelines.loading import COLOUR_CONFIG, COLOUR_FILES, plain, saved, video

WANT = {"class_ids": [1, 2], "scores": [0.8, 0.4], "label_names": ["green", "blue"]}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("home"), OPFORGE_MAX_FRAMES=5) as up:
        yield up


@pytest.fixture(scope="module")
def colours(server):
    return store(server.http).json()["id"]


@pytest.fixture
def project(tmp_path):
    for name, content in {"colours.yml": COLOUR_CONFIG.encode(), "green.png": saved(plain()), **COLOUR_FILES}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    return tmp_path


def test_onnx_runtime_answers_until_the_one_bundle_is_built_and_past_its_range(server, colours):
    def engine_of(records):
        (record,) = records
        # The mean of a larger image is rounded more.
        assert {key: record[key] for key in WANT} == WANT | {"scores": pytest.approx(WANT["scores"], abs=2e-5)}
        return record["engines"]["cls"]

    images = [saved(plain(width=width, height=height)) for width, height in ((32, 24), (33, 50), (2561, 1))]
    assert engine_of(run(server.http, colours, "a.png", images[0])) == "onnxruntime"
    engines = [engine_of(warm_up(server.http, colours, "a.png", image)) for image in images]
    assert engines == ["native", "native", "onnxruntime"]
    builds = server.http.get(f"/pipelines/{colours}").json()["builds"]
    assert [each["shapes"] for each in builds] == [[[1, 3, "input0_2", "input0_3"]]]

    dims = {"input0_2": {"max": 2560, "typical": 480}, "input0_3": {"max": 2560, "typical": 640}}
    options = {"inputs": [{"name": "x", "shape": builds[0]["shapes"][0]}], "dims": dims}
    model = {"files": ("model.onnx", COLOUR_FILES["colours/model.onnx"])}
    job = server.http.post("/convert", files=model, data={"options": json.dumps(options)}).json()
    assert job["cached"]
    assert job["artifact"]["manifest"]["verification"]["status"] == "passed"


def test_a_run_gives_a_record_for_each_image_and_frame_and_its_pictures(server, colours):
    files = [("a.png", saved(plain())), ("a.png", b"no image"), ("clip.mp4", video([plain((250, 0, 0))] * 2))]
    reply = server.http.post(f"/pipelines/{colours}/run?wait=120", files=[("files", each) for each in files])
    good, bad, *frames = reply.json()["result"]
    assert (good["fn"], good["label_names"], bad["error"]["code"]) == ("a.png", ["green", "blue"], "bad_image")
    assert [(each["frame_id"], each["label_names"][0]) for each in frames] == [(0, "red"), (1, "red")]
    archive = zipfile.ZipFile(io.BytesIO(server.http.get(reply.json()["artifact"]["url"]).content))
    assert sorted(archive.namelist()) == ["a.png", "clip.mp4", "manifest.json", "result.json"]
    assert json.loads(archive.read("result.json")) == reply.json()["result"]


def test_a_run_past_the_limit_on_frames_fails_and_the_next_works(server, colours):
    reply = server.http.post(f"/pipelines/{colours}/run?wait=120", files={"files": ("long.mp4", video([plain()] * 6))})
    assert (reply.status_code, reply.json()["error"]["code"]) == (422, "too_large")
    assert run(server.http, colours, "a.png", saved(plain()))[0]["class_ids"] == [1, 2]


@pytest.mark.parametrize(
    ("form", "status", "words"),
    [
        ({"inputs": '{"bbox": [[NaN, 0, 4, 4]]}'}, 422, '"bbox" holds NaN'),
        ({"inputs": '[{"bbox": [[0, 0, 4, 1e999]]}]'}, 422, "or an infinity"),
        ({"inputs": '{"frame_id": true}'}, 422, "inputs[0].frame_id"),
        ({"stored": json.dumps({"b.png": "0" * 64})}, 409, 'does not have "b.png"'),
    ],
)
def test_a_faulty_run_is_refused_when_it_is_sent(server, colours, form, status, words):
    reply = server.http.post(f"/pipelines/{colours}/run", files={"files": ("a.png", saved(plain()))}, data=form)
    assert reply.status_code == status and words in reply.json()["error"]["message"]


def test_a_warm_pipeline_ends_with_the_fork_server_and_is_loaded_again(server, colours):
    run(server.http, colours, "a.png", saved(plain()))
    _worker, fork_server, *forked = descendants(server.process.pid)
    assert forked
    kill(fork_server)
    eventually(lambda: not any(map(is_alive, forked)))
    assert run(server.http, colours, "a.png", saved(plain()))[0]["class_ids"] == [1, 2]


@pytest.mark.parametrize(
    ("old", "new", "code"),
    [
        ("ClasOutput", "ClassOutput", "unknown_step"),
        ("cls.scores", "cls.score", "unknown_key"),
        ("labels.txt", "names.txt", "missing_file"),
        ("- input.image\n", "- cls.scores\n", "cycle"),
    ],
)
def test_a_faulty_config_is_refused_when_it_is_sent(server, old, new, code):
    reply = store(server.http, COLOUR_CONFIG.replace(old, new))
    assert (reply.status_code, reply.json()["error"]["code"]) == (422, code)
    assert new.strip("- \n").partition(".")[0] in reply.json()["error"]["message"]


def test_scopes_apply_and_a_deleted_pipeline_is_gone(server, colours):
    reader, builder = (
        server.client(server.http.post("/tokens", json={"name": scope, "scopes": [scope]}).json()["token"])
        for scope in ("read", "build")
    )
    other, image = COLOUR_CONFIG.replace("topk: 2", "topk: 1"), {"files": ("a.png", saved(plain()))}
    assert store(reader).json()["id"] == colours
    assert store(reader, other).status_code == 403
    assert reader.post(f"/pipelines/{colours}/run", files=image).status_code == 403
    assert builder.delete(f"/pipelines/{colours}").status_code == 403
    own = store(builder, other).json()["id"]
    assert builder.delete(f"/pipelines/{own}").status_code == 204
    assert builder.post(f"/pipelines/{own}/run", files=image).status_code == 404
    assert [each["id"] for each in reader.get("/pipelines").json()["items"]] == [colours]


def test_the_client_finds_the_files_beside_a_config(server, colours, project):
    with opforge.Client(server.url, (server.home / "admin-token").read_text().strip()) as client:
        pipeline = client.create_pipeline(project / "colours.yml")
        (record,) = client.run_pipeline(pipeline, project / "green.png").result
    assert (pipeline.id, pipeline.keys) == (colours, ["fn", *WANT])
    assert record["scores"] == WANT["scores"]


def test_the_command_prints_records_saves_pictures_and_reports_a_bad_image(server, project):
    (project / "broken.jpg").write_bytes(b"\xff\xd8\xff")
    command = [OPFORGE, "pipeline", "run", "colours.yml", "green.png", "broken.jpg", "--output", "out"]
    environment = server.environment | {"OPFORGE_URL": server.url}
    done = subprocess.run(command, cwd=project, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 2
    assert ["green", "1", "0.8"] in [line.split() for line in done.stdout.splitlines()]
    assert "error: broken.jpg" in done.stderr
    assert (project / "out" / "green.png").exists()


def test_an_index_is_built_from_a_folder_and_searched_with_given_boxes(server, project):
    def command(*words):
        environment = server.environment | {"OPFORGE_URL": server.url}
        return subprocess.run(
            [OPFORGE, "pipeline", *words], cwd=project, env=environment, capture_output=True, text=True
        )

    gallery = {"green tea/1.png": saved(plain((0, 9, 0))), "red.png": saved(plain((9, 0, 0))), "notes.txt": b"hello"}
    for name, content in gallery.items():
        (project / "gallery" / name).parent.mkdir(parents=True, exist_ok=True)
        (project / "gallery" / name).write_bytes(content)
    (project / "shelf.yml").write_text(yaml.safe_dump({"MODEL": retrieval.config(score_thres=0.99)}))
    (project / "shelf.png").write_bytes(saved(np.hstack([plain((200, 0, 0)), plain((0, 200, 0))])))
    (project / "boxes.json").write_text(json.dumps({"bbox": retrieval.BOXES}))
    built = command("index", "shelf.yml", "gallery")
    assert "2 images of 2 labels" in built.stdout and "left out notes.txt" in built.stderr, built.stderr
    assert "--force" in command("index", "shelf.yml", "gallery").stderr
    done = command("run", "shelf.yml", "shelf.png", "--files", "build/index", "--inputs", "boxes.json", "--json")
    assert done.returncode == 0, done.stderr
    (record,) = json.loads((project / "build/results/result.json").read_text())
    assert (record["rec_doc"], record["dt_bboxes"]) == (["red", "green tea"], retrieval.BOXES[::2])
