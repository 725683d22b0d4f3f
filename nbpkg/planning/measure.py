from nbpkg.planning.layer_profile import profile_layers as profile_layers  # FORWARD: use layer_profile
