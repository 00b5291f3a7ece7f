"""The built-in generation back ends."""
