"""The numbers in each kind of result, and what follows from them.

`display` turns these into text and figures. The public classes lie above both: `Result` is a `ResultData` that can also
print, plot and save itself, and so for the others.
"""
