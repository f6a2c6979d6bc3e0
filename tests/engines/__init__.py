"""Real engines on a CPU. `./run engines` runs each file of tests in an environment of its own."""
