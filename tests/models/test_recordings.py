"""The checkpoints that the quick tests rebuild are those that transformers writes."""

import json

import checkpoints
import pytest


@pytest.mark.full
def test_every_recording_rebuilds_byte_for_byte(tmp_path):
    assert checkpoints.recordings()
    for number, key in enumerate(checkpoints.recordings()):
        ours, theirs = tmp_path / f"{number}-ours", tmp_path / f"{number}-theirs"
        checkpoints.rebuild(key, ours)
        checkpoints.save_with_transformers(json.loads(key), theirs)
        files = [{path.name: path.read_bytes() for path in folder.iterdir()} for folder in (ours, theirs)]
        same = files[0] == files[1]
        assert same, key
