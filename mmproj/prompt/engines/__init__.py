"""Handing a prompt to an LM: one file for each engine."""
