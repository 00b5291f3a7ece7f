"""From a step's examples to the packs that each rank runs."""
