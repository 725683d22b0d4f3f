"""The machine underneath: devices, clocks, memory, files and provenance."""
