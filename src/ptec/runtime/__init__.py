"""Running a `.pte` file on ExecuTorch's own runtime. Its modules import torch only when they need it."""
