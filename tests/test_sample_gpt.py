"""Text from a run's final weights."""

import sys
from itertools import islice

import pytest
import torch
from helpers import toy_batch, toy_model

import sample_gpt
import train_gpt


def test_the_final_weights_have_the_logged_loss_and_give_text(unbroken, monkeypatch, capfd):
    home, (losses, _) = unbroken
    model, sizes = sample_gpt.load_model(home / "saved/weights.pt")
    tokens = torch.tensor(list((train_gpt.__doc__ * 2).encode()[:385]))
    assert model(tokens[:-1].view(-1, 16), tokens[1:].view(-1, 16)).item() / 384 == pytest.approx(losses[40], abs=1e-4)
    monkeypatch.setattr(sys, "argv", ["", str(home / "saved"), "--prompt=The bé", "--tokens=40", "--seed=0"])
    sample_gpt.main()
    sample_gpt.main()
    said = capfd.readouterr().out
    assert (
        said.startswith("The bé") and said[: len(said) // 2] * 2 == said and len(said) > 80 and sizes["seq_len"] == 16
    )


@pytest.mark.parametrize("recipe", ["muon", "gpt2-muon"])
@pytest.mark.parametrize(("prompt", "starts"), [(3, [0] * 4 + [4] * 4 + [8] * 4), (9, [3] + [7] * 4 + [11] * 4)])
def test_sampling_recalls_what_a_whole_pass_would_compute(recipe, prompt, starts):
    model, text, found = toy_model(recipe), toy_batch(0)[0].flatten().tolist(), []
    tokens = text[:prompt]
    for logits in islice(sample_gpt.next_logits(model, tokens, window=6), len(starts)):
        found.append(logits)
        tokens.append(text[len(tokens)])
    wanted = [model(torch.tensor([text[start:end]]))[0, -1] for end, start in enumerate(starts, start=prompt)]
    torch.testing.assert_close(found, wanted)
