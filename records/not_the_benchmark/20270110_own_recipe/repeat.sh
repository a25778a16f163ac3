#!/usr/bin/env bash
# repeat.sh SHARDS OUT: the runs of PLAN.md, with `speedrun` on the path. Repeat it after an interruption.
set -euo pipefail
here=$(dirname "${BASH_SOURCE[0]}")
books=$1 out=$2 simple=$here/simple.py
proxy=(--preset proxy --first-seed 10)

speedrun sweep frontier 'frontier Anchor=off' 'frontier TailAverage=off' --fork-at 500 --seeds 1 "${proxy[@]}" --out "$out/frontier"
speedrun sweep frontier 'frontier '{TwoMemories,Residual,Soap,Anneal,RowGains,Lookahead,Eigenbasis}=off \
  'frontier Residual.before=Toner() hidden.RadialBrake.before=Tone(True)' --seeds 1 "${proxy[@]}" --out "$out/frontier"

speedrun sweep "$simple" "$simple "{'ContraToSoft=Spectral()','Tone=off','TonedDecay=Decay(0.05)','Toner.after=Soap(1)'} \
  "$simple "{'Tone.after=NorMuon()','TonedDecay.after=Lookahead(LinearCooldown(0.3),during=Span(300,2200))'} \
  --seeds 2 "${proxy[@]}" --out "$out/simple"
