"""Ranks on this computer that are as good as on several: each has its own working folder and caches."""

import json
import tempfile
from pathlib import Path

from support import UNEVEN_TENSOR_SPLIT, YOKE, logits, run

ENTER = 'cd "$0/$MLX_RANK"; export HF_HOME="$PWD/home"; unset HF_HUB_CACHE YOKE_CACHE; . ./profile; exec "$@"'


class Machines:
    def __init__(self, folder, count=4):
        self.folder = Path(folder)
        self.places = [self.folder / str(rank) for rank in range(count)]
        for rank, place in enumerate(self.places):
            place.mkdir(parents=True)
            self.prepare(rank, "")

    def prepare(self, rank, line):
        """Has a rank's shell run this first."""
        (self.places[rank] / "profile").write_text(line)

    def command(self, *arguments):
        launch = [YOKE, "launch", "-p", 0, "-n", len(self.places), "--"]
        return [*launch, "sh", "-c", ENTER, self.folder, YOKE, *arguments]

    def yoke(self, *arguments, **options):
        return run(*self.command(*arguments), **options)

    def pull(self, *flags, **options):
        return json.loads(self.yoke("pull", "--json", *flags, **options).stdout)

    def logits(self, model, tokens, *flags, **options):
        return logits(model, tokens, *flags, program=self.yoke, **options)

    def files(self, rank, pattern="*"):
        found = (self.places[rank] / "home").rglob(pattern)
        return sorted(path for path in found if path.is_file() and not path.is_symlink())

    def stored(self, rank):
        """Bytes of models, without the plans that rank 0 remembers."""
        return sum(path.stat().st_size for path in self.files(rank) if "plans-1" not in path.parts)


def streamed_logits(model, tokens, *flags):
    """Those of an uneven tensor split, from a folder that only the first of its three ranks has."""
    with tempfile.TemporaryDirectory() as folder:
        machines = Machines(folder, 3)
        (machines.places[0] / "model").symlink_to(model)
        result = machines.logits("model", tokens, *UNEVEN_TENSOR_SPLIT, *flags)
        assert machines.files(2, "*.pack")
        return result
