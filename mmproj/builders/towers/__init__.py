"""Encoders that more than one family uses, or that are too long for their family's file."""
