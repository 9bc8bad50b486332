# The course for an NVIDIA card, on Linux or Windows. conda brings Python, and pip brings the
# pinned packages, with PyTorch's own CUDA build. In this folder:
#   conda env create -f environment-gpu.yml
#   conda activate routes-to-pistar-gpu
#   jupyter lab
name: routes-to-pistar-gpu
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip
  - pip:
      - --extra-index-url https://download.pytorch.org/whl/cu130
      - -c constraints.txt
      - torch==2.13.0+cu130
      - -e .[trl]
