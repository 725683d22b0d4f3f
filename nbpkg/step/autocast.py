"""Moved."""

from nbpkg.runtime.devices import (
    active_autocast as active_autocast,  # FORWARD: use nbpkg.runtime.devices.active_autocast
)
from nbpkg.runtime.devices import autocasting as autocasting  # FORWARD: use nbpkg.runtime.devices.autocasting
from nbpkg.runtime.devices import (
    choose_autocast as choose_autocast,  # FORWARD: use nbpkg.runtime.devices.choose_autocast
)
