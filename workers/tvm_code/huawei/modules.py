"""The modules that an operator file imports."""

import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from importlib.abc import MetaPathFinder
from types import ModuleType, SimpleNamespace
from typing import Any

from tvm import te, topi

from workers.tvm_code.huawei import builds, old_tvm, ready_made, util
from workers.tvm_code.huawei.dsl import CALLS

ROOTS = ("te", "topi")


def _exported(module: ModuleType) -> dict[str, Any]:
    return {name: getattr(module, name) for name in module.__all__}


def _register(name: str) -> Callable[[Any], Any]:
    """Names a compute for Ascend's graph fusion, which one operator's build does not use."""
    return lambda function: function


_BUILD_CONFIG = {"build_config": nullcontext(), "build_config_update": lambda config, key, value: config}

# A parent comes before its children.
MODULES: dict[str, Mapping[str, Any]] = {
    "te": {},
    "te.lang": {},
    "te.lang.cce": {
        **CALLS,
        "auto_schedule": builds.auto_schedule,
        "cce_build_code": builds.cce_build_code,
    },
    "te.lang.cce.util": {"shape_to_list": util.shape_to_list},
    "te.platform": _BUILD_CONFIG,
    "te.platform.cce_build": _BUILD_CONFIG,
    "te.platform.fusion_manager": {"fusion_manager": SimpleNamespace(register=_register)},
    "te.tvm": {
        **old_tvm.NAMES,
        "build": builds.build,
        "create_schedule": builds.create_schedule,
        "lower": builds.lower,
    },
    "te.tvm.expr": old_tvm.EXPRESSIONS,
    "te.tvm.target": {"cce": lambda options=None: nullcontext()},
    "te.tvm.tensor": {"Tensor": te.Tensor, "PlaceholderOp": te.PlaceholderOp, "ComputeOp": te.ComputeOp},
    "topi": {name: value for name, value in vars(topi).items() if callable(value) and not name.startswith("_")},
    "topi.cce": {},
    "topi.cce.tf_round": {"tf_round_cce": ready_made.tf_round_cce},
    "topi.cce.tf_tile": {"tf_tile_cce": ready_made.tf_tile_cce},
    "topi.cce.util": _exported(util),
    "topi.generic": {"auto_schedule": builds.auto_schedule},
    "topi.nn": {name: value for name, value in vars(topi.nn).items() if not name.startswith("_")},
    "topi.util": {"get_const_int": topi.utils.get_const_int, "get_const_tuple": topi.utils.get_const_tuple},
}


def _not_provided(name: str) -> str:
    return f"opforge does not provide {name}; docs/huawei-te.md lists the names that it does"


class _Module(ModuleType):
    def __getattr__(self, name: str) -> Any:
        raise AttributeError(_not_provided(f"{self.__name__}.{name}"))


class _Refuser(MetaPathFinder):
    """Words the error of `import te.tik` and `from te import tik`, for which Python discards the AttributeError."""

    def find_spec(self, fullname: str, path: Any = None, target: ModuleType | None = None) -> None:
        if fullname.partition(".")[0] in ROOTS:
            raise ImportError(_not_provided(fullname))


def install() -> None:
    """Make `te` and `topi` importable."""
    for name, members in MODULES.items():
        module = sys.modules[name] = _Module(name)
        vars(module).update(members, __path__=[])
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)
    sys.meta_path.insert(0, _Refuser())
