# conda env create -f environment.yml, from the root of a clone
# The C++ compiler must be the system's: conda's builds kernels for a newer libstdc++ than pip's torch loads.
name: dynamo-workbench
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pip
  - pip:
      - torch==2.13.0
      - -e .[thunder,dev]
