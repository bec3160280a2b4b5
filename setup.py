from pathlib import Path
from runpy import run_path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py

HERE = Path(__file__).parent


class BuildWithStartupFile(build_py):
    """Also installs the .pth file, which has to lie at the top of site-packages."""

    def run(self):
        super().run()
        # An editable wheel holds nothing from the build folder.
        install = self.get_finalized_command("install")
        folder = install.install_lib if self.editable_mode else self.build_lib
        self.copy_file(str(HERE / "paddle_qcomm/cli/run/paddle_qcomm.pth"), folder)


setup(
    name="paddle_qcomm",
    version=run_path(str(HERE / "paddle_qcomm" / "version.py"))["__version__"],
    description="Quantized gradient sync for Paddle and PaddleNLP's Trainer",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    packages=find_packages(include=["paddle_qcomm*"]),
    package_data={
        "paddle_qcomm": ["py.typed", "cli/run/*.pth", "kernels/cuda/*.cu", "kernels/cuda/*.cuh"]
    },
    cmdclass={"build_py": BuildWithStartupFile},
    entry_points={"console_scripts": ["qcomm = paddle_qcomm.cli.main:main"]},
    python_requires=">=3.9",
    # Paddle is not listed: its builds have different names, and the user's must stay.
    install_requires=[
        "ml_dtypes>=0.4",
        "numba>=0.60",
        "numpy>=1.23",
        "psutil",
        "pydantic>=2.5,<3",
        "pyyaml>=6",
        "rich>=13",
        "safetensors>=0.4",
    ],
    extras_require={
        "cpu": ["paddlepaddle"],
        "gpu": ["paddlepaddle-gpu"],
        # No version, since Paddle's and PyTorch's wheels each pin an exact one.
        "cuda": ["nvidia-cuda-nvrtc-cu12"],
        "plot": ["matplotlib"],
        # PaddleNLP does not import without the pins that follow it.
        "paddlenlp": [
            "paddlenlp==3.0.0b4",
            "aistudio-sdk==0.2.6",
            "datasets<4",
            "numpy<2",
            "pip",
            "pyarrow<21",
            "setuptools",
        ],
        "paddleformers": ["paddleformers==1.2.0", "numpy<2", "pyarrow<23"],
    },
)
