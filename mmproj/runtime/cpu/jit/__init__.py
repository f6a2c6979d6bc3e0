"""The means to write a kernel in Python, compile it at run time, and run it on torch's threads."""
