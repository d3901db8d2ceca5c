site_name: fedplat
site_description: Federated learning for fleets of unequal clients
strict: true
# Links then name files, so that the pages also open straight from the disk.
use_directory_urls: false

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Concepts: concepts.md
  - Choosing a recipe: choosing.md
  - Guides:
      - guides/experiments.md
      - guides/data.md
      - guides/batches.md
      - guides/models.md
      - guides/tasks.md
      - guides/pretrained.md
      - guides/python.md
      - guides/fleets.md
      - guides/strategies.md
      - guides/planning.md
      - guides/narrow-models.md
      - guides/compression.md
      - guides/clustering.md
      - guides/edges.md
      - guides/personal-models.md
      - guides/privacy.md
      - guides/secure-aggregation.md
      - guides/differential-privacy.md
      - guides/suites.md
      - guides/deployment.md
      - guides/hub.md
      - guides/sites.md
      - guides/operations.md
      - guides/engines.md
      - guides/many-machines.md
      - guides/flower.md
  - Extend:
      - extend/server-part.md
      - extend/client-algorithm.md
      - extend/codec.md
      - extend/clustering.md
  - Reference:
      - reference/commands.md
      - reference/settings.md
      - reference/site-file.md
      - reference/presets.md
      - reference/python.md
      - reference/parts.md
      - reference/run-folder.md
      - reference/hub-files.md
      - reference/wire-format.md
      - reference/benchmarks.md
      - reference/architecture.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  # The default fonts come from another host.
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
extra_css: [theme/style.css]

markdown_extensions:
  - attr_list
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

hooks: [docs/theme/reference.py]
exclude_docs: |
  *.py
  __pycache__/

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/theme/comments.py]
            show_root_heading: true
            separate_signature: true
            show_signature_annotations: true
            show_attribute_values: false
            show_labels: false
            docstring_section_style: list
            line_length: 80
            show_source: false
            show_bases: false
            show_if_no_docstring: true
            members_order: source
            filters: ["!^_", "!^model_config$"]
