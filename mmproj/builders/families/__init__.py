"""One file a family: its graph, the geometry of its inputs, and its entry for the table."""
