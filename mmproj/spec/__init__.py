"""What builders state and the rest obeys: settings, geometry, dialects, and the Embedding."""
