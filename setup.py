"""Builds the package, which is pure Python. The tools' settings are in pyproject.toml."""

import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
SOURCE = (HERE / "megatron_lite" / "__init__.py").read_text(encoding="utf-8")
(VERSION,) = re.findall(r'^__version__ = "(.+)"$', SOURCE, re.MULTILINE)

EXTRAS = {
    "nvml": ["nvidia-ml-py"],
    "parquet": ["pyarrow"],  # for Arrow files too
    "wandb": ["wandb"],
    "zstd": ["backports.zstd; python_version < '3.14'"],
}
TOOLS = ["hypothesis", "import-linter", "mypy", "psutil", "pytest", "pytest-xdist", "ruff"]
# torch's CUDA builds bring their own. Beside a CPU build, the tests of our kernels need it.
TOOLS += ["triton; sys_platform == 'linux'"]
TOOLS += ["peft", "tiktoken"]  # what the tests compare LoRA and TikTokenizer with
STUBS = ["types-PyYAML", "types-tqdm"]

setup(
    name="megatron-lite",
    version=VERSION,
    description="A Megatron-style trainer for GPT pretraining and SFT whose numbers can be trusted",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license_expression="Apache-2.0",
    python_requires=">=3.11",
    packages=find_packages(include=["megatron_lite", "megatron_lite.*"]),
    package_data={"megatron_lite": ["py.typed"]},
    install_requires=[
        "huggingface-hub",
        "jinja2",
        "numpy",
        "protobuf",
        "PyYAML",
        "safetensors",
        "sentencepiece",
        "tensorboard",
        "tokenizers",
        "torch>=2.11",
        "tqdm",
        "transformers>=5",
    ],
    extras_require={
        **EXTRAS,
        # It compiles against the installed torch and CUDA: give pip --no-build-isolation.
        "te": ["transformer-engine[pytorch]>=2.9"],
        "dev": [*TOOLS, *STUBS, *(package for extra in EXTRAS.values() for package in extra)],
    },
    entry_points={"console_scripts": ["megatron-lite = megatron_lite.cli:main"]},
)
