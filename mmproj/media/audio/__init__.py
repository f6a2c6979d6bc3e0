"""Recordings: decoding and resampling them."""
