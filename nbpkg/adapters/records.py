"""The records that describe a block. Their fields are those of Tinker, so its tables work unchanged."""

from dataclasses import dataclass


@dataclass
class MethodLocation:
    """Which statements of which method make a block.

    Attributes:
        source_method_path: Dotted names to try. A class means its `forward`.
        start_key_word: The range starts at the first statement that contains this; None is the method's start.
        end_key_word: The range ends at the last statement that contains this; None is the method's end.
        cut_mode: Keep everything but the range.
    """

    source_method_path: list[str]
    start_key_word: str | None
    end_key_word: str | None
    cut_mode: bool = False


@dataclass
class ParamSource:
    """Where one argument of a block comes from.

    Attributes:
        name: The argument.
        source_name: What the value is called at its source, if not the same.
        from_forward: True for an earlier block's output, False for an entry of the batch.
    """

    name: str
    source_name: str | None = None
    from_forward: bool = True

    def __post_init__(self) -> None:
        if self.source_name is None:
            self.source_name = self.name


@dataclass
class BlockAdapter:
    """One block of a model. A table is a list of these, in the order in which they run.

    Attributes:
        block_name: Its name in results.
        method_location: Its statements.
        return_values: The variables that it returns.
        append_method_signatures: Arguments that it takes beyond the method's own.
        module_path: The submodule that is its `self`; "" is the model.
        weight_param_module: The submodules of that one whose parameters it owns. Absent ones are skipped.
        input_source: Its arguments.
    """

    block_name: str
    method_location: MethodLocation
    return_values: list[str]
    append_method_signatures: list[str] | None
    module_path: str
    weight_param_module: list[str]
    input_source: list[ParamSource]

    @property
    def source_method_path(self) -> list[str]:
        """The dotted names at which the block's method may be found."""
        return self.method_location.source_method_path

    @property
    def key_words(self) -> tuple[str | None, str | None]:
        """The keywords at which the range starts and ends."""
        return self.method_location.start_key_word, self.method_location.end_key_word
