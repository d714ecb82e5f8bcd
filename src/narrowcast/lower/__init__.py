"""(graph, plan, statistics) to a lowered graph. Nothing here decides."""
