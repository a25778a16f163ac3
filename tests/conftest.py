import pytest
import torch

torch.set_num_threads(1)


@pytest.fixture
def graphs():
    """The graphs that torch.compile makes. They are traced as for a GPU, and then run without Inductor."""
    made = []

    def backend(graph, inputs):
        made.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    with torch.compiler.set_stance("default", force_backend=backend):
        yield made
