"""Longrein: post-training of language models on long sequences."""
