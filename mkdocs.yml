site_name: ltood
site_description: Out-of-distribution detection on long-tailed images
use_directory_urls: false  # so that the pages open from a disk too
exclude_docs: |
  *.py
  __pycache__/

nav:
  - Start:
      - index.md
      - At a glance: repository/README.md
      - Results: results.md
      - Changelog: repository/CHANGELOG.md
  - Tutorials:
      - For research: tutorials/research.md
      - For photos: tutorials/photos.md
  - Guides:
      - For research:
          - Training: training.md
          - Evaluating a checkpoint: checkpoints.md
          - Your own method: own-method.md
          - Studies: studies.md
          - Reports and W&B: reports.md
          - The two papers: papers.md
          - GPUs, clusters and Docker: clusters.md
      - For your own images:
          - Train, predict, export: your-images.md
          - Keeping it right in use: in-use.md
      - For everybody:
          - Data: data.md
          - Splits: splits.md
          - Python: python.md
  - Reference:
      - Detectors: detectors.md
      - Methods: methods.md
      - Metrics: metrics.md
      - Runs: runs.md
      - API:
          - api/ltood.md
          - api/methods.md
      - Architecture: architecture.md
      - Contributing: repository/CONTRIBUTING.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # it would come from Google
  features: [navigation.tabs, navigation.sections, navigation.indexes, navigation.footer, content.code.copy, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}
extra_css: [site.css]

hooks: [docs/hooks.py]
watch: [ltood, README.md, CHANGELOG.md, CONTRIBUTING.md]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/hooks.py]
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            docstring_section_style: list
            separate_signature: true
            show_signature_annotations: true
            show_root_heading: true
            show_source: false
            show_symbol_type_toc: true

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # GitHub's anchors
