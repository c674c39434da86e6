"""SavedModel signatures and export."""
