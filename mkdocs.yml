site_name: torch-bsattn
theme: readthedocs
nav:
  - index.md
  - tutorial.md
  - interface.md
  - masks.md
  - chosen_keys.md
  - scores.md
  - flex_attention.md
  - varlen.md
  - migrating.md
  - transformers.md
  - video.md
  - spmd.md
  - estimate.md
  - check_tpu.md
  - matmul.md
  - selfcheck.md
  - runtimes.md
  - kernels.md
  - performance.md
  - limits.md
  - architecture.md
  - reference.md
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            heading_level: 2
            filters: ["!^_"]
