"""The options of the user, and the hyperparameters that are resolved from them and from the labels."""
