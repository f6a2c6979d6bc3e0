"""Files and threads. Nothing here knows of models or media."""
