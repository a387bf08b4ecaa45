#!/usr/bin/env bash
# Evaluate, train and evaluate again, on this machine:   train.sh [FOLDER]
#
# FOLDER (default quickstart-out) gets the trained model, the rollouts and the reports. STEPS is the number of steps, of
# four tasks each. PORT and the next port must be free.
set -euo pipefail
here=$(dirname "$0") out=${1:-quickstart-out} port=${PORT:-30000}
url=127.0.0.1:$port
mkdir "$out"
trap 'kill $(jobs -p) 2>/dev/null; wait' EXIT

slime-router worker --port $((port + 1)) 2>"$out/worker.log" &
slime-router serve --port "$port" --worker-urls 127.0.0.1:$((port + 1)) --data-dir "$out/rollouts" 2>"$out/router.log" &
run=(slime-router run "$here/run.toml" --url "$url" --folder "$out/run")

"${run[@]}" --evaluate
"${run[@]}" >"$out/run.log" 2>&1 &
runner=$!
python3 "$here/../grpo.py" --url "$url" --steps "${STEPS:-16}" --out "$out/model"
kill "$runner" 2>/dev/null || true # It has tasks left if STEPS was below 16.
wait "$runner" || true
"${run[@]}" --evaluate
