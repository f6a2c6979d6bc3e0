"""What is built on a front end: inspection, the check against transformers, bundles and training."""
