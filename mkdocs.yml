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
  - Prepare: [tokenize.md, fine-tuning.md, tables.md, importing.md, rows.md]
  - Curate: [selections.md, cleaning.md]
  - Train: [training.md, numpy-and-pytorch.md, plans.md, memory.md, hand-offs.md]
  - Investigate: [reading.md, tracing.md]
  - Operate: [writing.md, exporting.md, storage.md, scaling.md, moving-over.md]
  - Reference: [commands.md, api.md, glossary.md, guarantees.md, limits.md, format.md, benchmarks.md,
                architecture.md]
