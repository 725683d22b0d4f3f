"""A static bash interpreter: it finds which commands a script would start, with which arguments, and runs nothing.

Like bash it works on bytes, so each character here stands for one byte of the file. `interpreter` is the entry point.

At an unknown condition both branches are taken, and any variable that differs between them is unknown. After a `source`
of a missing file or an `eval` of unknown text, every variable is unknown, except that CANN's `set_env.sh` and the setup
files of conda and of a login are assumed to set no flags. Also unknown are the order of an associative array, what
`mapfile` reads, and a match against an extglob or a POSIX class. An unset variable is unknown if it leaves a flag
without its value, or is a name in capitals in arithmetic.

Features that change how other lines are read are refused: aliases, `declare -n` and a `DEBUG` trap. The limits are
256 KiB for a file or a value, 100 levels of nesting, and about 10,000 statements, loops included.
"""
