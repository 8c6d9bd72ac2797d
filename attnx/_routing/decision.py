"""Says where a call would go, and what speaks against each other backend."""

from dataclasses import dataclass

from attnx._core.call import Forced
from attnx._core.capabilities import Reason
from attnx._core.spec import CallSpec
from attnx._core.text import format_table
from attnx._routing import registry
from attnx._routing.forcing import forced_names
from attnx._routing.registry import Assumptions
from attnx._routing.router import candidates_for, slowness_of


@dataclass(frozen=True)
class Decision:
    """Where a call would go, and why. Prints as a table."""

    call: str
    backend: str | None  # None if a forced choice admits no backend that fits
    why: str
    fitting: list[str]  # every backend that could run it, best first
    rejected: dict[str, list[Reason]]
    is_slow_path: bool = False  # whether the call would give a SlowPathWarning

    def to_dict(self) -> dict[str, object]:
        rejected = {name: [vars(reason) for reason in reasons] for name, reasons in self.rejected.items()}
        return {**vars(self), "rejected": rejected}

    def __str__(self) -> str:
        rows = [[name, "chosen" if name == self.backend else "fits", ""] for name in self.fitting]
        for name, reasons in self.rejected.items():
            rows.append([name, "rejected", "\n".join(reason.problem for reason in reasons)])
        table = format_table(["backend", "verdict", "reasons"], rows)
        return f"{self.call}\n-> {self.backend or 'no backend'}: {self.why}\n\n{table}"


def decide(spec: CallSpec, forced: Forced, assume: Assumptions | None = None) -> Decision:
    """What `router.choose` would do, with every backend's verdict. Changes nothing."""
    candidates, why = candidates_for(spec, forced, assume)
    everyone = dict.fromkeys(candidates + candidates_for(spec, None, assume)[0])
    reasons = {backend.name: registry.refusals(backend, spec, assume) for backend in everyone}
    chosen = next((backend for backend in candidates if not reasons[backend.name]), None)
    slowness = None if chosen is None or forced_names(forced) else slowness_of(chosen, spec)
    return Decision(
        call=str(spec),
        backend=None if chosen is None else chosen.name,
        why=why if slowness is None else f"a slow path, {slowness}; no better backend takes the call",
        fitting=[name for name, against in reasons.items() if not against],
        rejected={name: against for name, against in reasons.items() if against},
        is_slow_path=slowness is not None,
    )
