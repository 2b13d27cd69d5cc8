"""PopTorch Geometric: graphs of fixed size, and PyTorch Geometric's layers in forms that compile."""
