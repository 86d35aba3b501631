"""Export a PyTorch ResNet-50 as StableHLO with its weights baked in: python examples/torch_export.py OUT

It needs torch, torchax, jax and transformers, and downloads the model from Hugging Face.
"""

import sys
from pathlib import Path

import jax
import torchax
import transformers

model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
weights, forward = torchax.extract_jax(model)
logits = jax.jit(lambda image: forward(weights, (image,), {"return_dict": False})[0])
exported = jax.export.export(logits)(jax.ShapeDtypeStruct((1, 3, 224, 224), "float32"))
Path(sys.argv[1]).write_bytes(exported.mlir_module_serialized)
