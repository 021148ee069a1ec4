"""How a network runs: devices, its tuned twin, compilation, CUDA graphs and several processes."""
