# FORWARD: use nbpkg.planning.inputs.recipe.read_recipe
from nbpkg.planning.inputs.recipe import read_recipe

__all__ = ["read_recipe"]
