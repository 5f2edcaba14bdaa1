site_name: dpoly
strict: true
use_directory_urls: false
hooks: [docs/hooks.py]
exclude_docs: |
  *.py
  __pycache__/
watch: [dpoly, README.md, CHANGELOG.md, CONTRIBUTING.md]
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/docstrings.py]
            docstring_style: numpy
            docstring_options: {warn_unknown_params: false}
            show_root_full_path: false
            docstring_section_style: list
            inherited_members: true
            filters: ["!^_", "^__call__$"]
            show_root_heading: true
            show_source: false
            show_bases: false

nav:
  - Overview: index.md
  - Guides:
      - guides/first-model.md
      - guides/python.md
      - guides/reading.md
      - guides/dated-tables.md
      - guides/retraining.md
      - guides/rating.md
      - guides/many-rows.md
      - guides/clusters.md
      - guides/clicks.md
      - guides/embeddings.md
      - guides/detection.md
      - guides/squares.md
      - guides/vca.md
      - guides/extending.md
  - Reference:
      - reference/install.md
      - reference/command-line.md
      - reference/commands.md
      - reference/python.md
      - reference/files.md
      - reference/columns.md
      - reference/onnx.md
      - reference/rating-tables.md
      - reference/report.md
      - reference/running.md
      - reference/formats.md
      - benchmarks.md
      - reference/datasets.md
      - reference/glossary.md
      - CHANGELOG.md
  - Design:
      - architecture.md
      - design/model.md
      - design/solver.md
      - design/validation.md
      - design/layers.md
      - design/stochastic.md
      - design/forecasts.md
      - reproduce.md
      - CONTRIBUTING.md
