# conda env create -f environment.yml, from the root of a clone
name: dynamo-workbench
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pip
  - cxx-compiler # Inductor compiles its CPU kernels as C++
  - pip:
      - torch==2.13.0
      - -e .[thunder,dev]
