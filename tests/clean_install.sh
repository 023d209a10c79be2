#!/usr/bin/env bash
# Install twoview into a new environment outside the checkout, and run the demo and two notebooks.
#   tests/clean_install.sh wheel|git [PYTHON] [EXTRA REQUIREMENT...]
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
work_directory=$(mktemp -d)
cd "$work_directory"
"${2:-python$(cat "$checkout/.python-version")}" -m venv env
requirement="git+file://$checkout"
if [ "$1" = wheel ]; then
  env/bin/pip wheel --quiet --no-deps "$checkout"
  requirement=$(echo twoview-*.whl)
fi
env/bin/pip install --quiet "$requirement" "${@:3}"
export PATH="$work_directory/env/bin:$PATH" TWOVIEW_CACHE="$work_directory/cache"
twoview demo
twoview notebooks notebooks
papermill notebooks/train_recognition.ipynb out.ipynb
papermill notebooks/3_recordings.ipynb out.ipynb
python -V && pip list 2>/dev/null | grep -iE '^(torch|av|nbdev|ipykernel|matplotlib|transformers) '
echo "Clean install passed in $work_directory"
