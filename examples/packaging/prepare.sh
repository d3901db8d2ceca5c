#!/bin/bash
# Gives each clinic's made-up table to that clinic alone, and the folders for tokens to the hub's user.
set -euo pipefail
maker=$1 data=$2 tokens=$3 owner=$4

python "$maker"
for file in clinics/*; do
    name=$(basename "$file")
    target=$data/${name%.*}/$name
    [[ -e $target ]] || cp "$file" "$target"
done
chown "$owner" "$tokens"/*
