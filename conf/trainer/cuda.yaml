device: cuda
