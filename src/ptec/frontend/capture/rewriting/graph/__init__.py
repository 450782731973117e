"""The traced graph, as blocks that become the bodies of branches and loops."""
