"""Give each call a device and a kernel, and say why."""

from contextlib import suppress

from opforge.errors import InputError, invalid
from opforge.graph import Call, Graph
from opforge.manifest import Candidate, KernelChoice
from opforge.plugin import Declined, Kernel, Registry, Target
from opforge.specs import BuildOptions
from ops.ir.control import every_call
from ops.ir.dimensions import NotStatic
from ops.ir.sizes import is_dynamic
from ops.passes.placement.islands import unprofitable
from ops.passes.placement.parts import cpu_of

MAX_NODES_IN_MESSAGE = 5


def select_kernels(registry: Registry, graph: Graph, target: Target, options: BuildOptions) -> dict[Call, KernelChoice]:
    plain_only, accelerator = options.kernels == "reference", registry.accelerator(target)
    if accelerator is None:
        return {call: choose_kernel(registry, call, target, plain_only) for call in every_call(graph)}
    if reason := target.why_no_compiler():
        raise invalid("unsupported_target", "target", f"{target.name} cannot be built: {reason}")

    offers = {call: candidates_for(registry, call, target, plain_only) for call in graph.calls}
    accepted = {call: choice for call, offer in offers.items() if (choice := best_of(call, offer))}
    left = {call: _why_declined(offer, accelerator.name) for call, offer in offers.items() if call not in accepted}
    if left and not options.fallback:
        raise _refusal(left, target)
    # A graph that the device takes whole was asked for there, however small it is.
    left |= unprofitable(graph, set(accepted), accelerator) if left else {}

    choices = {}
    for call in graph.calls:
        if call in left:
            choice = choose_kernel(registry, call, cpu_of(registry, target), plain_only)
            choice.others += offers[call]
        else:
            choice = accepted[call]
        choice.device = registry.kernels[choice.kernel].device
        choice.reason = left.get(call, f"{accelerator.name} accepts it")
        choices[call] = choice
    return choices


def _why_declined(offer: list[Candidate], device: str) -> str:
    reasons = dict.fromkeys(each.declined or "" for each in offer)
    if len(reasons) > 1:
        reasons.pop(ONLY_REFERENCE, None)
    return f"{device} declines it: {'; '.join(reasons) or 'it has no kernel for this op'}"


def _refusal(declined: dict[Call, str], target: Target) -> InputError:
    # A node may be several calls, of which its own op comes first, before those that handle its sizes.
    by_name: dict[str, dict[str, str]] = {}
    for call, reason in declined.items():
        node = {"name": call.name, "type": call.definition.name, "code": "unsupported_ops", "reason": reason}
        by_name.setdefault(call.name, node)
    nodes = list(by_name.values())
    listed = "; ".join('"{name}" ({type}): {reason}'.format(**node) for node in nodes[:MAX_NODES_IN_MESSAGE])
    if len(nodes) > MAX_NODES_IN_MESSAGE:
        listed += f"; details.nodes has all {len(nodes)}"
    problem = f"is false, but some nodes need the CPU of {target.name}: {listed}. Leave this key out to run them there"
    return invalid("unsupported_ops", "fallback", problem, nodes=nodes)


ONLY_REFERENCE = "the request asks for the reference kernels"


def choose_kernel(registry: Registry, call: Call, target: Target, plain_only: bool) -> KernelChoice:
    candidates = candidates_for(registry, call, target, plain_only)
    if choice := best_of(call, candidates):
        return choice
    reasons = "; ".join(f"{each.kernel}: {each.declined}" for each in candidates)
    raise InputError("unsupported_ops", f'no kernel runs "{call.name}" on {target.name} ({reasons})')


def candidates_for(registry: Registry, call: Call, target: Target, plain_only: bool) -> list[Candidate]:
    candidates = []
    for kernel in registry.kernels_for(call.definition, target.device):
        forced_out = plain_only and not kernel.plain
        verdict = Declined(ONLY_REFERENCE) if forced_out else _score(kernel, call, target)
        if isinstance(verdict, Declined):
            candidates.append(Candidate(kernel=kernel.name, declined=verdict.reason))
        else:
            candidates.append(Candidate(kernel=kernel.name, score=verdict))
    return candidates


def _score(kernel: Kernel, call: Call, target: Target) -> int | Declined:
    if (kernel.device == "cpu" and not callable(kernel.schedule)) or not is_dynamic(call):
        with suppress(NotStatic):
            return kernel.score(call, target)
    return Declined("a size is known only at run time")


def best_of(call: Call, candidates: list[Candidate]) -> KernelChoice | None:
    scores = {each.kernel: each.score for each in candidates if each.score is not None}
    if not scores:
        return None
    best = min(scores, key=lambda name: (-scores[name], name))
    others = [each for each in candidates if each.kernel != best]
    return KernelChoice(node=call.name, op=call.definition.name, kernel=best, score=scores[best], others=others)
