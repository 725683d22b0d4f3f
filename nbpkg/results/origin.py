# FORWARD: use nbpkg.results.provenance
from nbpkg.results.provenance import Origin, Provenance, reduced_precision_findings  # noqa: F401
