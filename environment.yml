# For an Ascend machine: `conda env create -f environment.yml`, then source CANN's set_env.sh.
# torch_npu needs a CPU build of the torch with its own number. docs/ascend.md has the set for mx_driving.
name: nbpkg
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pytorch-cpu=2.13
  - jupyterlab>=4
  - pandas>=2.2
  - matplotlib>=3.8
  - ipywidgets>=8.1
  - pip
  - pip:
      - torch_npu==2.13.0
      - -e .[cpu,plan,transformers,test]
