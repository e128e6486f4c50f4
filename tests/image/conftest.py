import json

import numpy as np
import pytest
from support import run, tool


@pytest.fixture
def decode(tmp_path):
    """For the bytes of each file: its frames [frames, height, width, 3], or the error."""

    def decoded(files, *model):
        paths = [tmp_path / str(number) for number in range(len(files))]
        for path, file in zip(paths, files, strict=True):
            path.write_bytes(file)
        lines = run(tool("models/tool_image"), *model, stdin="".join(f"{path}\n" for path in paths)).stdout
        return [
            result.get("error") or np.fromfile(f"{path}.rgb", np.uint8).reshape(result["shape"]).astype(int)
            for path, result in zip(paths, map(json.loads, lines.splitlines()), strict=True)
        ]

    return decoded
