"""Finding the first module that computes wrongly on a device, or in a dtype."""
