"""`nbpkg watch` puts this folder on PYTHONPATH, so that Python runs its `sitecustomize.py` at start-up."""
