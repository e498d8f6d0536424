#!/usr/bin/env bash
# Builds the image and trains the demo in it, as root on Debian, with no Docker engine and no image registry.
# The base is a stand-in: Debian 12 from debootstrap with its own Python 3.11, and not the official python image.
# It needs the packages buildah and debootstrap, and about 20 GB under TMPDIR. Arguments go to `buildah bud`.
set -euo pipefail
cd "$(dirname "$0")/.."

scratch=$(mktemp -d)
trap 'rm -rf --one-file-system "$scratch"' EXIT
buildah=(buildah --root "$scratch/storage" --runroot "$scratch/run" --storage-driver vfs)
export BUILDAH_ISOLATION=chroot

base=$("${buildah[@]}" from scratch)
root=$("${buildah[@]}" mount "$base")
debootstrap --variant=minbase --include=ca-certificates,python3-venv bookworm "$root" "${DEBIAN_MIRROR:-http://deb.debian.org/debian}"
chroot "$root" python3 -m venv /usr/local
"${buildah[@]}" config --env PATH=/usr/local/bin:/usr/sbin:/usr/bin "$base"
"${buildah[@]}" commit --rm "$base" stand-in

"${buildah[@]}" bud --from stand-in --file docker/Dockerfile --tag ltood "$@" .
container=$("${buildah[@]}" from ltood)
"${buildah[@]}" run --env WANDB_MODE=disabled "$container" -- \
    sh -c 'id && ltood train --config demo --trainer.max_epochs 2 --output runs/demo && test -f runs/demo/results.json'
