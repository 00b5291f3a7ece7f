"""Hydra's config groups, installed as `framework.conf`."""
