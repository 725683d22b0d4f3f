"""Finds out whether a case fails because of an earlier call, as it does if a kernel caches a value by shape."""

from collections.abc import Callable

from nbpkg.kernels.cases import Case, is_size
from nbpkg.kernels.checking.row import Row


def depends_on_earlier_calls(
    check: Callable[[Case], Row], failed: Case, passed: list[Case], cases: list[Case]
) -> bool:
    """Returns whether a case passes when it is the first of its sizes, and fails after one that `passed` before it.

    A kernel's cache cannot be cleared, so this takes sizes that none of the sweep's `cases` has. They are odd
    multiples, which fill a tile no better than the failed case did.
    """

    def shared_sizes(case: Case) -> list[str]:
        return [axis for axis, value in failed.items() if is_size([value]) and case[axis] == value]

    def likeness(case: Case) -> tuple[int, bool, bool]:
        return (
            len(shared_sizes(case)),
            case["dtype"] == failed["dtype"],
            case["direction"] == failed["direction"],
        )

    if not passed:
        return False
    earlier = max(passed, key=likeness)
    for axis in shared_sizes(earlier):
        used = {case[axis] for case in cases if is_size([case[axis]])}
        sizes = [failed[axis] * factor for factor in range(3, 16, 2) if failed[axis] * factor not in used]
        if len(sizes) < 3:
            continue
        # The last call shows that the third did not fail for being larger than the first.
        calls = [(failed, 0, "pass"), (earlier, 1, "pass"), (failed, 1, "fail"), (failed, 2, "pass")]
        if all(check(case | {axis: sizes[index]}).status == status for case, index, status in calls):
            return True
    return False
