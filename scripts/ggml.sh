#!/bin/sh
# ggml.sh FOLDER: sees to it that there is a ggml to build with. The system's serves if it is recent enough.
# Otherwise conda-forge's build, with its Vulkan back end, goes into FOLDER.
set -eu

"$(dirname "$0")/packages.sh" install gpu
if [ -e "$1/complete" ] || pkg-config --atleast-version 0.12 ggml 2>/dev/null; then
    exit
fi
for manager in micromamba mamba conda; do
    if command -v $manager >/dev/null; then
        echo "Installing ggml into $1 with $manager" >&2
        rm -rf "$1"
        $manager create --quiet --yes --prefix "$1" --override-channels --channel conda-forge 'llama.cpp=*=cpu*'
        touch "$1/complete"
        exit
    fi
done
echo "No ggml 0.12 or later, and no micromamba, mamba or conda to get one: yoke will use only NVIDIA GPUs." >&2
