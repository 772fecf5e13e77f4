"""The inner loops of split search, in a module for each backend."""
