"""One artifact: what it is, how it was made, and how to use it."""

import json
from collections import defaultdict
from contextlib import suppress
from typing import Any

from fastapi import Request, Response

from opforge.manifest import KernelChoice, Manifest
from ops.mappings import SAVED_OPS_FILE
from service.api.artifacts import find_artifact
from service.api.context import Caller, Reader
from service.api.downloads import bundle_stem
from service.api.errors import HttpError
from service.api.parameters import Text
from service.dashboard import bundles
from service.dashboard.filters import LISTING
from service.dashboard.rendering import origin_of, page_router, render
from service.dashboard.reports import verdict_of
from service.dashboard.snippets import fetching, is_wasm, snippets_of
from service.store import artifacts
from service.store.errors import TryLater
from service.wheels.wheel import has_wheel

MAX_FACT_CHARACTERS = 600

router = page_router()


def _alike_choices(manifest: Manifest) -> list[tuple[KernelChoice, list[str]]]:
    """Each choice once, with the nodes that it was made for."""
    groups: defaultdict[str, list[KernelChoice]] = defaultdict(list)
    for choice in manifest.kernels or ():
        groups[choice.model_dump_json(exclude={"node"})].append(choice)
    return [(group[0], [each.node for each in group]) for group in sorted(groups.values(), key=len, reverse=True)]


def _functions(manifest: Manifest) -> dict[str, list[str]]:
    """The nodes of each generated function, in running order. Capstone does not read WebAssembly's."""
    nodes: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for step in () if is_wasm(manifest) else manifest.steps or ():
        nodes[step.symbol] |= dict.fromkeys(step.nodes)
    return {symbol: list(names) for symbol, names in nodes.items()}


def _request_facts(manifest: Manifest) -> dict[str, str]:
    """Constants may be long. A source is shown apart."""
    texts = {key: json.dumps(value, ensure_ascii=False) for key, value in manifest.request.items() if key != "source"}
    return {key: text[:MAX_FACT_CHARACTERS] + "…" * (len(text) > MAX_FACT_CHARACTERS) for key, text in texts.items()}


def files_of(caller: Caller, artifact_id: str) -> dict[str, str]:
    """The hash of each upload. Of the saved ops that its job carried, only the request's `saved_ops` decide a hit."""
    with caller.service.engine.connect() as connection:
        uploads = artifacts.uploads_of(connection, caller.sees, artifact_id)
    return {name: sha256 for name, sha256 in uploads.items() if name != SAVED_OPS_FILE}


def _marks(manifest: Manifest) -> dict[str, Any]:
    """What its graph shows beside the nodes."""
    request = manifest.request
    return {
        "refused": [node.model_dump() for node in manifest.report.nodes] if manifest.report else [],
        "kernels": [kernel.model_dump() for kernel in manifest.profile.kernels] if manifest.profile else [],
        "starts": [entry["name"] for entry in request.get("inputs", ())],
        "ends": request.get("outputs", []),
    }


@router.get("/dashboard/artifacts/{artifact_id}")
def artifact_page(request: Request, caller: Reader, artifact_id: Text) -> Response:
    engine, artifact = caller.service.engine, find_artifact(caller, artifact_id)
    manifest = Manifest.model_validate_json(artifact.manifest)
    files, code_files, example, outline = [], {}, "", None
    with suppress(TryLater), bundles.opened(engine, artifact) as archive:
        files, code_files = archive.infolist(), bundles.code_files(archive)
        outline = bundles.outline_url(artifact, archive)
        example = bundles.text_of(archive, "example.c") if "example.c" in code_files else ""
    return render(
        request,
        "artifact.html",
        artifact=artifact,
        manifest=manifest,
        files=files,
        code_files=code_files,
        functions=_functions(manifest),
        choices=_alike_choices(manifest),
        request_facts=_request_facts(manifest),
        uploads=files_of(caller, artifact.id),
        outline=outline,
        marks=outline and _marks(manifest),
        verdict=manifest.report and verdict_of(manifest.report),
        fetching=fetching(bundle_stem(artifact), f"{origin_of(request)}/artifacts/{artifact.id}/bundle"),
        has_wheel=has_wheel(manifest, caller.service.registry),
        snippets=snippets_of(manifest, example),
    )


@router.get("/dashboard/artifacts/{artifact_id}/code")
def code_of_artifact(request: Request, caller: Reader, artifact_id: Text, name: str) -> Response:
    """A file of the bundle, or a function of its library."""
    artifact = find_artifact(caller, artifact_id)
    manifest = Manifest.model_validate_json(artifact.manifest)
    with bundles.opened(caller.service.engine, artifact) as archive:
        if name in (languages := bundles.code_files(archive)):
            return render(request, "code.html", text=bundles.text_of(archive, name), language=languages[name])
        if manifest.static_library and name in _functions(manifest):
            text = bundles.assembly_of(archive, manifest.static_library, name)
            return render(request, "code.html", text=text, language=LISTING)
    raise HttpError(404, "not_found", "the bundle has no such file or function; choose one from the list")
