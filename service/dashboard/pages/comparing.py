"""Two artifacts side by side."""

from fastapi import Request, Response

from opforge.manifest import Manifest
from service.api.artifacts import find_artifact
from service.api.context import Caller, Reader
from service.api.parameters import Text
from service.dashboard import comparison
from service.dashboard.pages.artifact import files_of
from service.dashboard.rendering import page_router, render

router = page_router()


def _side(caller: Caller, artifact_id: str) -> comparison.Side:
    artifact = find_artifact(caller, artifact_id)
    return comparison.Side(artifact, Manifest.model_validate_json(artifact.manifest), files_of(caller, artifact.id))


@router.get("/dashboard/artifacts/{artifact_id}/compare/{other_id}")
def comparison_page(request: Request, caller: Reader, artifact_id: Text, other_id: Text) -> Response:
    sides = _side(caller, artifact_id), _side(caller, other_id)
    return render(
        request,
        "comparison.html",
        sides=sides,
        differences=comparison.key_differences(*sides),
        source_difference=comparison.source_difference(*sides),
        measures=comparison.measures(*sides),
        node_times=comparison.node_times(*sides),
        kernels=comparison.kernel_differences(*sides),
    )
