"""The device that runs a model, and the processes that train together."""
