name: stfe
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.15
  - pip
  - pip:  # conda-forge has no pytorch for this Python yet
      - -e .[dev]
