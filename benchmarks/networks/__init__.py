"""Times bare MLPs of the sizes that people train, against `torch.nn` in the same run."""
