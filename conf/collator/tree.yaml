# A prompt is computed once for all of its continuations in a pack.
name: tree
