"""Published network architectures: one ``nn.Module`` in each file, independent of training and configs."""
