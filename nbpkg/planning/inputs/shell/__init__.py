"""Works out which commands a bash script would start, and with which words. Nothing is ever run.

A script is read as bash reads it, in bytes: each character here stands for one byte of the file.
"""
