#!/usr/bin/env bash
# Train every run behind figures/, and rebuild its tables and figures. Finished runs are skipped.
#   figures/remake.sh [DATA] [RUNS]
# DATA contains ucf101/, room/ and rare-3-SEED/. THUMOS14 is the path of that dataset.
set -euo pipefail
cd "$(dirname "$0")/.."
data=${1:-../shared/data}
runs=${2:-runs/figures}
thumos14=${THUMOS14:-data/thumos14}

# Each of two shards gets one core.
run_sweep() {
  OMP_NUM_THREADS=1 twoview reproduce "$@" allow_missing=true --part 1/2 &
  OMP_NUM_THREADS=1 twoview reproduce "$@" allow_missing=true --part 2/2
  wait $!
}
train_on_ucf101() { run_sweep "$@" --data "$data/ucf101" --out "$runs/papers"; }
train_on_thumos14() { run_sweep "$@" --data "$thumos14" --out "$runs/thumos14"; }
store_outputs() { python figures/renew_outputs.py "nbs/experiments/$1.ipynb" runs="$2" out=figures; }

train_on_thumos14 paper-localization # needs a GPU
train_on_thumos14 guef-small seed=0
train_on_thumos14 small-localization max_stream_dim=128
train_on_thumos14 guef-small-as-printed max_stream_dim=128 seed=0
for variant in classification_weight=1 amplitude=0 evidence_weight=0 refine=true; do
  train_on_thumos14 guef-small max_stream_dim=128 seed=0,1 "$variant"
done
rm -rf figures/runs
twoview archive "$runs/thumos14" --out figures/runs
cp "$runs/thumos14/guef-small/allow_missing=True,seed=0/train.ipynb" figures/training_report.ipynb
ruff format figures/training_report.ipynb
store_outputs paper_localization figures/runs

train_on_ucf101 gag-small method=baseline,nag,gag seed=0,1
train_on_ucf101 gag-small method=whole seed=0
train_on_ucf101 gag-small-slowfast method=baseline,nag,gag seed=0
python -m benchmarks.ideas "$data" "$runs" figures/ideas
store_outputs paper_recognition "$runs/papers"

python -m benchmarks.marking "$data" "$runs/marking" "$runs/marking-report"
cp "$runs"/marking-report/marking.{png,csv} figures/marking

twoview train localization --data "$data/room" --out "$runs/room" labels=events.csv folds=4
twoview report "$runs/room" --out "$runs/room-report"
mkdir -p figures/room
cp "$runs"/room-report/{timelines.png,confidence.png,verdict.md} figures/room
