"""From a mask's expression to a schedule of the tiles that run."""
