"""The linear small area models, as pure functions of the outcomes."""
