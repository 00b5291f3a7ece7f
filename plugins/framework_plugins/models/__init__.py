"""What model families need beyond their stock classes."""
