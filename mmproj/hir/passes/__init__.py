"""Rewrites that hold on any device. They emit nodes and never touch a weight: staging moves that work to binding."""
