"""The methods as `torch.optim.Optimizer`s, for any model. They run the same stages as the recipes."""
