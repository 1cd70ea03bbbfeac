"""A package index of one small wheel, so that a real install takes a second and no network."""

import zipfile

INFO = "sample_kernels-1.dist-info"
FILES = {
    "sample_kernels/__init__.py": "",
    "sample_kernels/attention.py": "HEADS = 4\n",
    f"{INFO}/METADATA": "Metadata-Version: 2.1\nName: sample-kernels\nVersion: 1\n",
    f"{INFO}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
}


def wheelhouse(folder):
    """The variables that let the scripted engine install from it."""
    folder.mkdir(parents=True, exist_ok=True)
    record = "".join(f"{name},,{len(text)}\n" for name, text in FILES.items()) + f"{INFO}/RECORD,,\n"
    with zipfile.ZipFile(folder / "sample_kernels-1-py3-none-any.whl", "w") as wheel:
        for name, text in {**FILES, f"{INFO}/RECORD": record}.items():
            wheel.writestr(name, text)
    return {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(folder), "STOKER_NO_INSTALL": "0"}
