"""A plugin whose op runs a test's statement inside the build."""

from tvm import te

from opforge.plugin import Registry

registry = Registry()


@registry.define("probe.run", reference=lambda x, *, statement: x)
def run(x, *, statement: str):
    exec("import fcntl, mmap, os, resource, signal, socket, subprocess, sys, time\n" + statement, {})
    return te.compute(x.shape, lambda i: x[i])
