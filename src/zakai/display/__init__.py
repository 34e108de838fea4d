"""Text, figures and web pages, made from the numbers in `zakai.results`.

- Text: `summary`, `verdict` (of a check), `rates` (of forgetting) and `findings` (of a report).
- `panels` describes a panel as data, from the arrays of `scene`. `plot` draws it with matplotlib and `charts` as SVG.
- Whole matplotlib figures: `states`, `fans`, `paths`, `residuals`, `distances` and `forgetting`.
- Web pages: `page` with `timeline` and `outlines` for a report, and `notebook`.
- `presented` gives a result its `plot`, `save` and `to_frame`. It imports no library for them until they are called.
"""
