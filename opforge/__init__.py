"""The public Python names of opforge. Importing them loads neither TVM nor the service."""

from opforge.errors import InputError, OpforgeError
from opforge.specs import ConvertOptions, ModelInput, OpInput, OpSpec, Verify

__all__ = ["ConvertOptions", "InputError", "ModelInput", "OpInput", "OpSpec", "OpforgeError", "Verify"]
