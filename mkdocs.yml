site_name: torchksos
site_description: PyTorch layers for kernel regression whose shape provably holds
strict: true
exclude_docs: "*.py"

nav:
  - index.md
  - quickstart.md
  - Fitting:
      - constraints.md
      - inputs.md
      - kernels.md
      - likelihoods.md
      - methods.md
      - tuning.md
  - Applications:
      - networks.md
      - tables.md
      - fields.md
      - ksos.md
  - Reference:
      - guarantee.md
      - solvers.md
      - saving.md
      - benchmarks.md
      - accuracy.md
      - architecture.md
      - api.md

theme:
  name: readthedocs
  highlightjs: false

validation:
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            # A module's members are the names in its __all__.
            filters: public
            extensions: [docs/griffe_examples.py]
            docstring_options:
              warn_missing_types: false
              warn_unknown_params: false
            heading_level: 2
            members_order: alphabetical
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true
