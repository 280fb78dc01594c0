site_name: jaxsurvey
strict: true
validation:
  anchors: warn
  omitted_files: warn
theme:
  name: readthedocs
  highlightjs: false
markdown_extensions:
  - pymdownx.superfences
  - pymdownx.highlight:
      noclasses: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_options: { warnings: false }
            show_root_heading: true
            show_if_no_docstring: true
            show_source: false
            filters: ["!^_"]
nav:
  - index.md
  - Methods:
      - estimation.md
      - publication.md
      - survival.md
      - weighting.md
      - nonprobability.md
      - multilevel.md
      - pps.md
      - twophase.md
      - smallarea.md
      - allocation.md
  - Research:
      - likelihoods.md
      - studies.md
      - sampling.md
      - scale.md
  - Reference:
      - files.md
      - from-r.md
      - conventions.md
      - coverage.md
      - execution.md
      - performance.md
      - api.md
