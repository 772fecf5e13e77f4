#!/bin/sh
# Trains the bundled face model, from the directories that docs/face-model.md describes.
# After an interruption, the same command resumes from its checkpoint in out/.
set -eu
: "${HAAR_WILD:?set HAAR_WILD to the directory of WIDER FACE images}"
: "${HAAR_DATA:?set HAAR_DATA to the directory of public data sets}"

python scripts/face_labels.py out
haar train --pos "$HAAR_WILD/train/coco.json" --pos out/masked.csv --pos out/montages/coco.json \
    --neg "$HAAR_DATA/backgrounds" --neg-turned "$HAAR_DATA/faces-photos" \
    --mirror --stages 12 --num-pos 80000 --num-neg 80000 -o out/face.json
cp out/face.json haarcli/model/bundled/face.json
