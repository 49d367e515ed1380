"""The public Python names of opforge. Each is imported on first use, and none loads TVM or the service."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opforge.client.api import Client as Client
    from opforge.client.errors import AccessError as AccessError
    from opforge.client.errors import NotFinished as NotFinished
    from opforge.client.errors import ServiceError as ServiceError
    from opforge.client.loading import load as load
    from opforge.client.progress import Progress as Progress
    from opforge.client.records import Artifact as Artifact
    from opforge.client.records import AuditEvent as AuditEvent
    from opforge.client.records import BatchItem as BatchItem
    from opforge.client.records import Check as Check
    from opforge.client.records import Job as Job
    from opforge.client.records import Project as Project
    from opforge.client.records import Token as Token
    from opforge.errors import InputError as InputError
    from opforge.errors import OpforgeError as OpforgeError
    from opforge.loader import Bundle as Bundle
    from opforge.pipelines.client import Pipeline as Pipeline
    from opforge.specs import AccuracyGoal as AccuracyGoal
    from opforge.specs import ConvertOptions as ConvertOptions
    from opforge.specs import ModelInput as ModelInput
    from opforge.specs import OpInput as OpInput
    from opforge.specs import OpSpec as OpSpec
    from opforge.specs import Preprocess as Preprocess
    from opforge.specs import Verify as Verify

__version__ = "0.1.0"

_NAMES = {
    "client.api": ["Client"],
    "client.errors": ["AccessError", "NotFinished", "ServiceError"],
    "client.loading": ["load"],
    "client.progress": ["Progress"],
    "client.records": ["Artifact", "AuditEvent", "BatchItem", "Check", "Job", "Project", "Token"],
    "errors": ["InputError", "OpforgeError"],
    "loader": ["Bundle"],
    "pipelines.client": ["Pipeline"],
    "specs": ["AccuracyGoal", "ConvertOptions", "ModelInput", "OpInput", "OpSpec", "Preprocess", "Verify"],
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names}

if not TYPE_CHECKING:  # So that a type checker still reports a mistyped name.
    __all__ = sorted(_MODULES)

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'opforge' has no attribute {name!r}")
        return getattr(import_module(f"opforge.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
