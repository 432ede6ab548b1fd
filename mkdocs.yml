site_name: braidflow
site_description: OneFlow's programming model in Python, on PyTorch's kernels
use_directory_urls: false  # So that site/index.html also opens from the disk.

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, toc.follow]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

markdown_extensions:
  - attr_list
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

hooks: [docs/api_hook.py]
exclude_docs: |
  api_hook.py
  __pycache__/

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: null
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start:
      - Overview: index.md
      - Install: install.md
      - Tutorial: tutorial.md
      - Fine-tuning on your file: fine-tuning.md
      - Coming from OneFlow: from-oneflow.md
      - OneFlow's projects: oneflow-projects.md
      - Coming from PyTorch: from-pytorch.md
      - Hugging Face's models: models.md
  - Guides:
      - Your own training loop: loop.md
      - Hugging Face's Trainer: trainer.md
      - Parallel training: parallel.md
      - Accumulation: accumulation.md
      - Mixtures of experts: experts.md
      - Long sequences: context.md
      - Automatic layouts: auto-parallel.md
      - Deferred tensors: deferred.md
      - Data: data.md
      - OneFlow's readers: ofrecord.md
      - Launching: launching.md
      - Clusters: clusters.md
      - Speed: speed.md
      - Padding: padding.md
      - Checkpoints: checkpoints.md
      - Serving: serving.md
      - Errors: errors.md
  - Reference:
      - API: api.md
      - Graphs: graph.md
      - Global tensors: global-tensors.md
      - Ops on global tensors: rules.md
      - Eager API: eager.md
      - Optimizers: optimizers.md
      - OneEmbedding: one-embedding.md
      - Quantization: quantization.md
      - Global functions: global-function.md
      - Scopes and jobs: scopes-and-jobs.md
      - Environment variables: environment.md
      - Benchmarks: benchmarks.md
  - Inside:
      - Contributing: contributing.md
      - One step through the compiler: walkthrough.md
      - Architecture: architecture.md
      - Rules, passes and schedules: extending.md
