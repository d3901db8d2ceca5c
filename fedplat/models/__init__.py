"""Built-in models, users' models, and what a model costs to train."""
