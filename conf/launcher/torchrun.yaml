# Start ranks on this machine, or join those that torchrun has started.
name: torchrun
nproc: null  # ranks on each node; null is one per GPU, or what sp.degree asks for without GPUs
nodes: 1
