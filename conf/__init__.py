"""Hydra's config groups, which a link makes `framework.conf`: in a clone as in the wheel."""
