site_name: jaxllm
site_description: vLLM's offline engine, rebuilt in JAX
site_dir: build/site
use_directory_urls: false # The site then opens from the disk too.
theme:
  name: readthedocs
  navigation_depth: 3
hooks: [docs/hooks.py]
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, jaxllm]

validation:
  links:
    anchors: warn
    unrecognized_links: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters: ["!^_"]
            heading_level: 3
            line_length: 100
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: README.md
  - Start:
      - docs/api.md
      - docs/command-line.md
      - docs/coming-from-vllm.md
      - docs/models.md
      - docs/errors.md
  - Generate:
      - docs/sampling.md
      - docs/chat.md
      - docs/images.md
      - docs/replies.md
      - docs/structured-outputs.md
      - docs/evaluation.md
      - docs/pooling.md
  - Run at scale:
      - docs/jobs.md
      - docs/memory.md
      - docs/batch.md
      - docs/server.md
      - docs/scaling.md
      - docs/quantisation.md
      - docs/speculation.md
      - docs/cpu.md
      - docs/observability.md
  - Train and inspect:
      - docs/lora.md
      - docs/training.md
      - docs/steering.md
  - Look up:
      - docs/reference.md
      - docs/performance.md
      - CHANGELOG.md
  - Develop:
      - docs/architecture.md
      - docs/simulator.md
      - CONTRIBUTING.md
