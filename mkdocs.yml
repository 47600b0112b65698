site_name: oprkit
site_dir: build/site
strict: true
theme:
  name: readthedocs
  navigation_depth: 3
exclude_docs: |
  *.py
  __pycache__/
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [build/installed]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            members_order: source
            merge_init_into_class: true
            filters: ["!^_", "^__call__$"]

nav:
  - Overview: index.md
  - getting-started.md
  - Guides:
      - guides/switching.md
      - guides/masks.md
      - guides/packed-training.md
      - guides/inference-engine.md
      - guides/int8-deployment.md
      - guides/embedding.md
      - guides/extending.md
  - Concepts:
      - concepts/layouts.md
      - concepts/operators.md
      - concepts/selection.md
      - concepts/tuning.md
      - concepts/glossary.md
  - Reference:
      - reference/functional.md
      - reference/pytorch.md
      - reference/flash-attention.md
      - reference/transformers.md
      - reference/fused-attention.md
      - reference/decode.md
      - reference/latent-attention.md
      - reference/multi-head-attention.md
      - reference/training.md
      - reference/convolution.md
      - reference/building-blocks.md
      - reference/algorithm-support.md
      - reference/plugins.md
      - reference/testing.md
      - reference/command-line.md
      - reference/from-megdnn.md
  - API:
      - reference/api/core.md
      - reference/api/operators.md
      - reference/api/functional.md
      - reference/api/torch.md
      - reference/api/extend.md
      - reference/api/testing.md
  - The project:
      - performance.md
      - architecture.md
      - contributing.md
