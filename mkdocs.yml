site_name: zakai
site_description: The optimal filter for a hidden SDE, to a stated tolerance
use_directory_urls: false

theme:
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            inherited_members: true
            members_order: source
            filters: ["!^_"]

nav:
  - Home: index.md
  - tutorial.md
  - Models and data:
      - model-file.md
      - python-models.md
      - tables.md
      - continuous.md
  - Running:
      - command.md
      - results.md
      - smoothing.md
      - forecasting.md
      - fitting.md
      - simulating.md
      - report.md
      - streams.md
      - scaling.md
  - Methods:
      - choosing.md
      - accuracy.md
      - methods.md
      - particle-filter.md
      - laplace.md
      - gaussian-filters.md
      - projection-filter.md
      - ensemble-filter.md
  - Error and memory:
      - checking.md
      - stability.md
      - divergences.md
  - Beyond filtering:
      - selection.md
      - spde.md
  - Reference:
      - mathematics.md
      - api.md
      - benchmarks.md
      - peers.md
      - contributing.md
