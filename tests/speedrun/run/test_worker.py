"""What the ranks do together before they train."""

from supervised_runs import start


def test_the_ranks_refuse_with_one_voice(home):
    started = start(home, "--data=nowhere")
    assert started.wait()[0] == 2 and started.said().startswith("error: there is no shard") and not started.said(1)
