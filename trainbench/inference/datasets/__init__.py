"""The data sets of the presets: a reader of the reference's files and its metric for each."""
