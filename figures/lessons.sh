#!/usr/bin/env bash
# Run the lessons on real data, and store their outputs.
#   figures/lessons.sh [DATA] [RUNS]      DATA contains ucf101/, gestures/ and raw/ (spliced videos)
set -euo pipefail
cd "$(dirname "$0")/.."
data=${1:-../shared/data}
runs=${2:-runs/figures}
store_outputs() { python figures/renew_outputs.py "nbs/lessons/$1.ipynb" "${@:2}"; }

store_outputs 1_agreement data="$data/ucf101" runs="$runs/papers"
store_outputs 2_guef data="${THUMOS14:-data/thumos14}"
store_outputs 3_recordings data="$data/raw"
store_outputs 4_clips data="$data/gestures"
