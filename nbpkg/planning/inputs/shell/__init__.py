"""A static bash interpreter: it finds which commands a script would start, with which arguments, and runs nothing.

Like bash it works on bytes, so each character here stands for one byte of the file. `interpreter` is the entry point.
"""
