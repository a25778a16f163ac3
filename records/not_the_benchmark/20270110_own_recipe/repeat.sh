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

speedrun search "$here/candidate.py" --space 'hidden.lr*=log(0.7,2)' 'hidden.rate*=log(0.15,1.5)' 'head.lr*=log(0.7,2.5)' \
  --trials 8 --confirm 1 --seeds 2 --preset proxy --first-seed 20 --out "$out/search"

confirm=(sweep frontier "$here/candidate.py" --preset proxy --first-seed 1000)
speedrun "${confirm[@]}" --seeds 4 --out "$out/fresh"
speedrun "${confirm[@]}" --seeds 3 --data "$books" --out "$out/books"
speedrun "${confirm[@]}" --seeds 3 --layers 3 --width 64 --head-dim 32 --out "$out/larger"
