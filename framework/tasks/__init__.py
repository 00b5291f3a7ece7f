"""What `task=` chooses: a module for each option."""
