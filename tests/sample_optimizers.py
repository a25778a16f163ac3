"""Classes of `torch.optim` as users write them. This text is also the start of a recipe file."""

import torch


class Handmade(torch.optim.Optimizer):
    """Its state is lazy, grows, is not all tensors, is wider than a bf16 weight, and is kept in four places."""

    def __init__(self, params, lr=1e-3, beta=0.9, squash=torch.tanh, depth=3):
        super().__init__(params, {"lr": lr, "beta": beta, "count": 0})
        self.squash, self.depth, self.peak, self.calls = squash, depth, lr, 0

    def step(self, closure=None):
        self.calls += 1
        self.state["sign"] = -self.state.get("sign", 1)
        for group in self.param_groups:
            group["count"] += 1
            for p in (p for p in group["params"] if p.grad is not None):
                state = self.state[p]
                if not state:
                    state.update(mean=torch.zeros_like(p, dtype=torch.float32), past=[], phase="early", size=1.0)
                if group["count"] == 5:
                    state.update(phase="late", first=p.grad.float().sum(0, keepdim=True))
                state["past"] = [*state["past"], p.grad][-self.depth :]
                state["size"] += p.grad.float().norm().item()
                update = state["mean"].lerp_(p.grad.float(), 1 - group["beta"]) + state["past"][0] / state["size"]
                if state["phase"] == "late":
                    update += state["first"] * self.peak
                rate = group["lr"] * p.ndim * (2 + self.state["sign"]) / self.calls
                p.data = p.data - (rate * self.squash(update)).to(p.dtype)
