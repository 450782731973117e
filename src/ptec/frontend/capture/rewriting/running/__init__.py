"""Running statements on every path, and joining the values that the paths leave."""
