# Show which tokens would be trained, and write them to <run.dir>/examples.jsonl. No weights are loaded.
name: inspect
