"""The one name of a target: a CPU's, or a CPU's and an accelerator's joined by a plus."""

from opforge.errors import invalid, nearest
from opforge.plugin import Registry


def canonical_target(name: str, registry: Registry, host: str) -> str:
    names = [host if part == "host" else part for part in name.split("+")]
    for unknown in (part for part in names if registry.find_target(part) is None):
        problem = f'there is no target "{unknown[:100]}"; use one of host, {", ".join(registry.targets)}'
        raise invalid("unknown_target", "target", problem, nearest=nearest(unknown, registry.targets))
    *others, own = map(registry.target, names)
    accelerator = registry.accelerator(own)
    if not (others or accelerator):
        return own.name
    cpu, *extra = others or [registry.targets[host]]
    if extra or not accelerator or cpu.device != "cpu":
        problem = f'"{name[:100]}" is not a CPU and then an accelerator; write a pair like "aarch64+opencl"'
        raise invalid("unknown_target", "target", problem)
    if reason := "it is several CPUs" if cpu.variants else accelerator.why_not_beside(cpu):
        problem = f"{own.name} cannot be built beside {cpu.name}: {reason}; name another CPU before the plus"
        raise invalid("unsupported_target", "target", problem)
    return f"{cpu.name}+{own.name}"
