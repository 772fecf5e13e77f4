"""The inputs of a job, and the positive and negative windows that are sampled from them."""
