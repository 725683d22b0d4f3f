"""What reading a script or a config gives."""

from dataclasses import dataclass, field

from nbpkg.planning.inputs.flags import Flags
from nbpkg.planning.inputs.script import Script
from nbpkg.planning.workload import Workload


@dataclass
class Recipe:
    """What a launch script or a config asks to train, and what reading it had to assume or leave out."""

    workload: Workload
    name: str = field(default="", compare=False)
    script: Script | None = field(default=None, compare=False)
    flags: Flags | None = None  # of that script
    old: bool = False  # whether that is for a MindSpeed-LLM on Megatron 0.8 or earlier
    devices: int | None = None  # how many processes its launcher starts
    devices_doubt: str = ""  # why that is not known, as the end of a sentence
    variables: dict[str, str] = field(default_factory=dict)  # those that it exports
    unmodelled: list[str] = field(default_factory=list)  # each changes the cost a little
    undecided: list[str] = field(default_factory=list)  # each could change it much
    params_exact: bool = True
    assumptions: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)  # why its program would refuse its command line

    @property
    def options(self) -> list[str]:
        """Its switches that change what a run costs."""
        given = self.flags.costing("modelled", "small", "large", "parameters") if self.flags else []
        return [each for each in given if self.flags and not self.flags.given.get(each[2:])]
