"""For ONNX's reference, whose own Loop never starts without a condition, and stacks only vectors rightly."""

from itertools import count
from typing import Any

import numpy as np
from onnx.reference.ops import op_loop


class Loop(op_loop.Loop):
    op_domain = ""
    # The reference sets these from the node.
    body: Any
    _run_body: Any

    def _run(  # type: ignore[override]
        self, trips: Any, condition: Any = None, *carried: Any, context: Any = None, **settings: Any
    ) -> Any:
        condition, rows = np.array(True) if condition is None else condition, []
        settings.pop("body", None)
        for trip in count() if trips is None else range(trips.item()):
            if not condition:
                break
            given = zip(self.body.input_names, (np.array(trip, "int64"), condition, *carried), strict=True)
            condition, *results = self._run_body((context or {}) | dict(given), **settings)
            carried = tuple(results[: self.N])
            rows.append(results[self.N :])
        if self.K and not rows:
            raise RuntimeError("a loop with no passes does not show the shapes of its scan outputs")
        return self._check_and_fix_outputs((*carried, *map(np.stack, zip(*rows, strict=True))))
