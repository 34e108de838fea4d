"""The model and the rows that it is run on."""
