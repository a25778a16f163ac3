#!/usr/bin/env bash
# repeat.sh SHARDS OUT [OPTIONS]: the whole study, from the top of the checkout. Repeat it after an interruption.
set -euo pipefail
here=$(dirname "${BASH_SOURCE[0]}")
out=$2
shared=(--preset tiny --device cpu --nproc-per-node 1 --data "$1" --set scored_at=None "${@:3}")

# Each variant, with the factor of its rate that won and the factors that were tried. The baseline is first.
tried=() chosen=()
while IFS='|' read -r variant best factors; do
  [[ $variant == *.py ]] && variant=$here/variants/$variant
  for factor in $factors; do
    [[ $factor == 1 ]] && tried+=("$variant") || tried+=("$variant hidden.lr*=$factor")
    [[ $factor == "$best" ]] && chosen+=("${tried[-1]}")
  done
done <<'TABLE'
muon|1|1 0.5 2 4
base_adamw.py|4|0.5 1 2 4 8 16
base_contra.py|1|0.5 1 2 4
base_soft.py|1|0.5 1 2 4
base_contra_soft.py|1|0.5 1 2 4
htmuon|1|0.5 1 2 4
base_newton.py|1|0.5 1 2 4
base_newton_contra_soft.py|1|0.5 1 2 4
contra-soft|2|0.5 1 2 4
soap-muon|1|0.5 1 2 4
frontier|1|0.5 1 2 4
newton-contra-soft Newton.period=6|0.5|0.25 0.5 1 2
newton-frontier Newton.period=6|1|0.5 1 2 4
TABLE

./run.sh sweep "${tried[@]}" "${shared[@]}" --seeds 1 --out "$out/tuning"
./run.sh sweep "${chosen[@]}" "${shared[@]}" --first-seed 1 --seeds 4 --out "$out/final"

final=$out/final
muon=("$final"/muon_*) contra=("$final"/base_contra.py_*) schedule=("$final"/base_contra_soft.py_*)
newton=("$final"/base_newton.py_*) whole=("$final"/{contra-soft,soap-muon,frontier}_*)

echo "The three claims:"
./run.sh compare "$contra" "$muon" | tail -n 1
./run.sh compare "$schedule" "$contra" | tail -n 1
./run.sh compare "$newton" "$muon" | tail -n 1

./run.sh plot "$muon" "$contra" "$schedule" "$newton" "${whole[@]}" --out "$out/plot.png" \
  --label={Muon,Contra,contra-to-soft,Newton-Muon,{contra-soft,soap-muon,frontier}' (whole)'} \
  --target "$(./run.sh rank "$muon" | awk 'NR == 2 { print $3 }')"
[[ -d $out/records ]] || ./run.sh submit "${whole[2]}" --name frontier --not-benchmark --records "$out/records"
