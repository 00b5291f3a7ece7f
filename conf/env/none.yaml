# Each sample is one turn.
name: none
