"""Stock transformers models, driven by a plan and scored by a chunked head."""
