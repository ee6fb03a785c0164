site_name: tfshards
theme: {name: readthedocs, highlightjs: false, navigation_depth: 3}
hooks: [tools/manual_hooks.py]
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions:
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [tools/manual_hooks.py:SharedOptions]
            filters: ["!^_"]
            heading_level: 3
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
nav:
  - index.md
  - tutorial.md
  - Making datasets: [tokenize.md, fine-tuning.md, tables.md, importing.md, rows.md, writing.md,
                      storage.md, scaling.md]
  - Using datasets: [reading.md, selections.md, cleaning.md, training.md, numpy-and-pytorch.md,
                     plans.md, tracing.md, memory.md, hand-offs.md, moving-over.md]
  - Reference: [commands.md, api.md, glossary.md, guarantees.md, limits.md, format.md, benchmarks.md,
                architecture.md]
