"""The recipes of `covid-severity train`, and the training loop and metrics that they share."""
