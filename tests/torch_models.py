"""A small real network and its training loop, for the tests of `fastopt.torch`."""

import io

import pytest

torch = pytest.importorskip("torch")
nn = torch.nn
torch.set_num_threads(1)  # on a busy machine, its spinning threads slow these tests tenfold


class Network(nn.Module):
    """With an embedding, a convolution, a norm, and a head of a single row."""

    def __init__(self, sparse=False):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(30, 6, sparse=sparse)
        self.convolution = nn.Conv2d(1, 2, 3)
        self.hidden = nn.Linear(16, 20)
        self.norm = nn.LayerNorm(20)
        self.head = nn.Linear(20, 1)

    def forward(self, tokens):
        features = self.convolution(self.embedding(tokens)[:, None]).tanh().flatten(1)
        return self.head(self.norm(self.hidden(features)).tanh())[:, 0]


def compute_loss(model, step):
    tokens = torch.randint(30, (8, 4), generator=torch.Generator().manual_seed(step))
    return (model(tokens) - (tokens.sum(1) / 20).sin()).square().mean()


def train(model, optimizer, steps, scheduler=None):
    """`steps` yields the seed of each batch. Return the flattened weights."""
    for step in steps:
        model.zero_grad()
        compute_loss(model, step).backward()
        optimizer.step()
        if scheduler is not None:
            scheduler.step()
    return flatten_weights(model)


def flatten_weights(model):
    return torch.cat([p.detach().flatten() for p in model.parameters()])


def make_two_groups(model, **second_group_options):
    matrices = [p for p in model.parameters() if p.ndim > 1]
    others = [p for p in model.parameters() if p.ndim <= 1]
    return [{"params": matrices}, {"params": others, **second_group_options}]


def save_and_load(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file)


def assert_weights_close(actual, expected, tolerance=1e-9):
    """`tolerance` is relative to the distance of `expected` from the initial weights."""
    distance = (expected - flatten_weights(Network()).to(expected.dtype)).norm()
    assert distance > 0
    assert (actual - expected).norm() < tolerance * distance
