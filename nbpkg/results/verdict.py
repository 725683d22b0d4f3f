"""Verdict and Finding. A result's mark, `.ok`, `assert_ok()`, the exit code and a report's summary follow them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

Status = Literal["pass", "fail", "inconclusive"]
Level = Literal["fail", "inconclusive", "warning", "note"]
LEVELS: tuple[Level, ...] = get_args(Level)
MARKS = {"pass": "✓", "fail": "✗", "inconclusive": "?", "warning": "!", "note": "·"}


@dataclass(frozen=True)
class Finding:
    """One thing that a check found, or could not check.

    Attributes:
        code: What kind of thing it is, such as "no_reference". Programs should read this, since the text may change.
        level: "fail" if something is wrong. "inconclusive" if something that could change the answer was not
            judged. Otherwise "warning" or "note".
        text: What was found.
        advice: What to do next. A note may have none.
    """

    code: str
    level: Level
    text: str
    advice: str = ""

    def __str__(self) -> str:
        return f"{self.text} {self.advice}".strip()


@dataclass(frozen=True)
class Verdict:
    """The answer of a result.

    Attributes:
        headline: The answer, in one sentence of at most 25 words.
        findings: Most severe first.
    """

    headline: str
    findings: Sequence[Finding] = ()

    def __post_init__(self) -> None:
        ordered = sorted(dict.fromkeys(self.findings), key=lambda finding: LEVELS.index(finding.level))
        object.__setattr__(self, "findings", tuple(ordered))

    @property
    def status(self) -> Status:
        """The level of the worst finding if that is "fail" or "inconclusive", and otherwise "pass"."""
        return status_of(self.findings)

    def __str__(self) -> str:
        lines = [f"  {MARKS[finding.level]} {finding}" for finding in self.findings]
        return "\n".join([f"{MARKS[self.status]} {self.headline}", *lines])


NO_BACKWARD = Finding(
    "no_backward",
    "warning",
    "Nothing requires a gradient, so there was no backward pass.",
    "To include it, unfreeze some parameters, and do not detach the loss.",
)
COMPILED = Finding(
    "compiled",
    "inconclusive",
    "Compiled code was not run: its eager form was checked in its place.",
    "Pass the model as it was before `torch.compile`. To check a compiled function, give it to `nbpkg.sweep`.",
)
NPU_UNUSABLE = Finding(
    "npu_unusable",
    "inconclusive",
    "This ran on the CPU, because torch_npu is installed but no NPU can be used.",
    'Run `nbpkg doctor` to see why. If you do mean the CPU, pass `device="cpu"` or set NBPKG_DEVICE=cpu.',
)


def status_of(findings: Iterable[Finding]) -> Status:
    levels = {finding.level for finding in findings}
    return "fail" if "fail" in levels else "inconclusive" if "inconclusive" in levels else "pass"


def listed(names: Iterable[str], most: int = 3, between: str = ", ") -> str:
    """Returns the first few distinct names, and how many more there are."""
    distinct = list(dict.fromkeys(names))
    rest = f" and {len(distinct) - most} more" if len(distinct) > most else ""
    return between.join(distinct[:most]) + rest
