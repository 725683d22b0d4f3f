from nbpkg.planning.costs.hardware import CARDS as CARDS  # FORWARD: use nbpkg.planning.costs.hardware.CARDS
