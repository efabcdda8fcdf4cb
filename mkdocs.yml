site_name: neuromtl
site_description: Multi-task prediction from functional connectomes
# So that site/index.html opens without a server.
use_directory_urls: false

theme:
  name: material
  # The theme's own fonts come from Google's servers.
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - toc: {permalink: true}
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.snippets: {check_paths: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            separate_signature: true
            merge_init_into_class: true
            show_if_no_docstring: true
            members_order: source
            filters: ["!^_"]
            docstring_options: {warn_missing_types: false}

nav:
  - Home: index.md
  - Start:
      - Installation: installation.md
      - Tutorial: tutorial.md
      - How a study runs: flow.md
      - Examples: examples.md
  - Data:
      - Cohorts: data.md
      - Your own cohort: own-cohort.md
  - Run a study:
      - Configuration: configuration.md
      - Validating on new subjects: validation.md
      - Python: python.md
      - Your own network: own-network.md
      - Sweeps and clusters: sweeps.md
      - Loggers and callbacks: wandb.md
      - Troubleshooting: troubleshooting.md
  - Read the output:
      - Run directories: runs.md
      - The report: report.md
      - Statistics: statistics.md
      - Brain networks: networks.md
  - Reference:
      - Methods: methods.md
      - Results: results.md
      - Performance: performance.md
      - Extending: extending.md
      - API: api.md
      - Development: development.md
