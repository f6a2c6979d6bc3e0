"""Our own kernels for the CPU, each of which does the work of several ops in one pass over memory."""
