"""Runs test kernels on parts of an acceptance grid."""

import nbpkg
from nbpkg.kernels.cases import cases_of
from nbpkg.kernels.kernel import find_kernel


def acceptance_cases(operator, **part):
    cases = cases_of(find_kernel(operator), None)
    return [case for case in cases if part.items() <= case.items()]


def sweep(operator, implementation, cases):
    return nbpkg.sweep(operator, implementation=implementation, grid=cases, device="cpu", progress=False)


def first_failure(operator, implementation, cases):
    """Returns the first case whose values are wrong, or None. An exception does not count."""
    for case in cases:
        if sweep(operator, implementation, case).table.status[0] == "fail":
            return case
    return None
