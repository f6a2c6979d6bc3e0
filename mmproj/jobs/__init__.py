"""Bulk jobs, which turn a data set into a store."""
