site_name: napari-covid-severity
site_dir: build/site
use_directory_urls: false
theme: {name: readthedocs, highlightjs: false}
hooks: [scripts/site_files.py]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [scripts/site_files.py]
            show_root_heading: true
            show_root_full_path: false
            show_source: false
validation: {anchors: warn, omitted_files: warn, unrecognized_links: warn}
nav:
  - README.md
  - Reading:
      - docs/first-reading.md
      - docs/guide.md
      - docs/worklist.md
      - docs/correcting.md
      - docs/lobes.md
      - docs/priors.md
      - docs/report.md
      - docs/staging.md
  - Files and servers:
      - docs/install.md
      - docs/files.md
      - docs/dicom.md
      - docs/exports.md
      - docs/pacs.md
      - docs/pacs-admin.md
  - Research:
      - docs/reference.md
      - docs/api.md
      - docs/cohorts.md
      - docs/training.md
  - Methods and figures:
      - docs/method.md
      - src/napari_covid_severity/model/bundled/README.md
      - docs/papers.md
      - docs/speed.md
  - CHANGELOG.md
  - CONTRIBUTING.md
