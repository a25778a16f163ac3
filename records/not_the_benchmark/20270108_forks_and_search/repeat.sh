#!/usr/bin/env bash
# repeat.sh SHARDS OUT: the whole study, from the top of the checkout. Repeat it after an interruption.
set -euo pipefail
out=$2
mkdir -p "$out"
speedrun=${SPEEDRUN:-./run.sh}
shared=(--preset tiny --layers 2 --width 64 --seq-len 32 --batch 64 --val-every 100 --device cpu --nproc-per-node 1 --data "$1")

# Step 2465 of the recipe's 2900 is step 255 of these 300.
late=(
  'TailAverage.blend=0.3'
  'TailAverage.blend=0.9'
  'TailAverage.rate=Switch(1/150,0.03,2465)'
  'TailAverage.rate=Switch(1/150,0.15,2465)'
  'RadiusPin.during=Switch(1,0,2465)'
  'RadialBrake.share=Switch(0.5,1,2465)'
  'RowFloor.share=Switch(0.3825,0,2465)'
  'RowFloor.share=Switch(0.3825,0.8,2465)'
  'CautiousDecay.rate=Switch(0.025,0.5,2465)'
  'Soap.blend=Switch(1,0,2465)'
  'momentum=Knots(((0,0.85),(300,0.95),(2465,0.95),(2900,0.5)))'
  'head.Adam.beta1=Switch(0.8,0.95,2465)'
)
from_the_start=('hidden.lr*=0.5' 'hidden.lr*=2' 'momentum=0.8')
variants=("${late[@]}" "${from_the_start[@]}")
tail=(--set scored_at=None --seeds 4 "${shared[@]}")
$speedrun sweep soap-muon "${variants[@]/#/soap-muon }" "${tail[@]}" --micro-batch 64 --fork-at 255 --out "$out/forked" --json >"$out/forked.json"
$speedrun sweep soap-muon "${variants[@]/#/soap-muon }" "${tail[@]}" --micro-batch 64 --out "$out/whole" --json >"$out/whole.json"
# Another micro-batch changes only rounding, as a second launch on GPUs does.
$speedrun attempt soap-muon "${tail[@]}" --micro-batch 32 --out "$out/rounded"
$speedrun rank "$out/rounded" --json >"$out/rounded.json"

short=(--steps 150 --micro-batch 64 "${shared[@]}")
$speedrun search muon "${short[@]}" --trials 27 --out "$out/search" --json >"$out/search.json" --space \
  'hidden.lr=log(0.00625,0.1)' 'momentum=uniform(0.65,0.95)' 'head.lr=log(0.002,0.032)' 'hidden.Decay.rate=log(0.0125,0.2)'
$speedrun sweep muon "${short[@]}" --seeds 1 --out "$out/grid" --json >"$out/grid.json" --grid hidden.lr=0.00625,0.025,0.1 \
  --grid momentum=0.65,0.8,0.95 --grid head.lr=0.002,0.008,0.032 --grid hidden.Decay.rate=0.0125,0.05,0.2

# The grid's best three get the search's fresh seeds.
mapfile -t best < <(grep -o '"variant": "[^"]*' "$out/grid.json" | head -n 3 | cut -d '"' -f 4)
$speedrun sweep muon "${best[@]}" "${short[@]}" --first-seed 1 --seeds 4 --out "$out/grid-confirmed" --json >"$out/grid-confirmed.json"
