"""Pictures: reading them, and carrying out views of them."""
