"""A wasm32 bundle through its JavaScript loader, in headless Chromium."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from tests.e2e.devices.catalogue import NETWORK
from tests.support.browser import browser  # noqa: F401 - a fixture
from tests.support.building import parse_model, run_onnxruntime, values
from tests.support.dynamic import PYRAMID, PYRAMID_DIMS, PYRAMID_SHAPES

RUN = """async ([folder, calls]) => {
    const bundle = await (await import(`/${folder}/opforge_bundle.mjs`)).load();
    return calls.map((inputs) => {
        try {
            const number = (kind) => (kind.startsWith("Big") ? BigInt : Number);
            const arrays = inputs.map(([kind, values, shape]) => {
                const data = globalThis[kind].from(values, number(kind));
                return shape ? { data, shape } : data;
            });
            return bundle.run(...arrays).map(({ data, shape }) => [shape, Array.from(data, Number)]);
        } catch (error) {
            return error.message;
        }
    });
}"""


@pytest.fixture(scope="module")
def in_page(forge, browser):  # noqa: F811 - the fixture
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=forge.root)) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            page = browser.new_page()
            page.goto(f"http://127.0.0.1:{server.server_port}/")
            yield lambda built, *calls: page.evaluate(RUN, [str(built.folder.relative_to(forge.root)), list(calls)])
        finally:
            server.shutdown()


def test_a_network_runs_in_a_browser(forge, in_page):
    images = [values((1, 3, 40, 40), seed=seed) * scale for seed, scale in ((0, 1), (1, 0.01))]
    calls = ([["Float32Array", image.ravel().tolist()]] for image in images)
    results = in_page(forge.model(NETWORK, target="wasm32", verify=False), *calls)
    for image, outputs in zip(images, results, strict=True):
        for (shape, data), want in zip(outputs, run_onnxruntime(NETWORK, image), strict=True):
            np.testing.assert_allclose(np.reshape(data, shape).astype(want.dtype), want, 1e-3, 1e-6, strict=True)
    assert results[0][2][0] != results[1][2][0], "the data decides this output's shape"


def test_the_loader_refuses_what_the_module_would_misread(forge, in_page):
    built = forge.model(parse_model("g (uint8[3] x, int64[1] i) => (y) { y = Gather(x, i) }"), target="wasm32")
    x, last = ["Uint8ClampedArray", [7, 8, 9]], ["BigInt64Array", [-1]]
    assert in_page(
        built,
        [x],
        [["Int8Array", [7, 8, 9]], last],
        [["Uint8Array", [7]], last],
        [x, ["BigInt64Array", [3]]],
        [x, last],
    ) == [
        "the inputs are [x, i], but 1 were given",
        "x must be Uint8Array(3), not Int8Array(3)",
        "x must be Uint8Array(3), not Uint8Array(1)",
        "the run failed with code 1: the data gives an index or a size that is out of range",
        [[[1], [9]]],
    ]


def test_the_loader_reads_dimensions_from_the_shapes(forge, in_page):
    built, images = forge.model(PYRAMID, dims=PYRAMID_DIMS, target="wasm32"), list(map(values, PYRAMID_SHAPES[1:]))
    wrong = [values(shape) for shape in ((1, 3, 6, 4), (1, 3, 4, 10), (1, 2, 4, 4))]
    calls = [[["Float32Array", x.ravel().tolist(), x.shape]] for x in (*wrong, *images)]
    results = in_page(built, [["Float32Array", [0]]], *calls)
    assert results[:4] == [
        "x must be { data, shape: [n, 3, h, w] }, not Float32Array",
        "h is 6 in x; it must be from 4 to 72, in multiples of 4",
        "the model cannot run with n = 1, h = 4, w = 10",
        "x must be { data, shape: [n, 3, h, w] }, not of the shape [1, 2, 4, 4]",
    ]
    for image, outputs in zip(images, results[4:], strict=True):
        for (shape, data), want in zip(outputs, run_onnxruntime(PYRAMID, image), strict=True):
            np.testing.assert_allclose(np.reshape(data, shape).astype(want.dtype), want, 1e-3, 1e-3, strict=True)
