"""One of two ranks for test_torch_libraries.py. The arguments are a directory and the rank."""

import sys
from pathlib import Path

import pytest
from torch import distributed
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DeviceMesh, distribute_tensor
from torch_models import Network, assert_weights_close, make_two_groups, torch, train

import fastopt


def check_zero_redundancy():
    def run(cls):
        model, saved = Network(), [None]
        for steps in range(3), range(3, 6):
            optimizer = ZeroRedundancyOptimizer(model.parameters(), cls, lr=0.01)
            if saved[0]:
                optimizer.load_state_dict(saved[0])
            result = train(model, optimizer, steps)
            optimizer.consolidate_state_dict()
            saved = [optimizer.state_dict() if distributed.get_rank() == 0 else None]
            distributed.broadcast_object_list(saved)
        return result

    assert_weights_close(run(fastopt.torch.AdamW), run(torch.optim.AdamW))
    for keywords in {"lr": "auto"}, {"clip_norm": 1.0}:
        with pytest.raises(ValueError, match="one shard"):
            ZeroRedundancyOptimizer(Network().parameters(), fastopt.torch.AdamW, **keywords)


def check_distributed_checkpoint(directory, cls, **keywords):
    model = Network().float()
    optimizer = cls(make_two_groups(model), **keywords)
    get_optimizer_state_dict(model, optimizer)  # which takes a step at lr=0
    initial_lr = optimizer.current_lr
    train(model, optimizer, range(6))
    assert keywords.get("lr") != "auto" or optimizer.current_lr > 2 * initial_lr
    checkpoint.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=directory)

    resumed_model = Network().float()
    resumed = cls(make_two_groups(resumed_model), **keywords)
    saved = get_optimizer_state_dict(resumed_model, resumed)
    checkpoint.load(saved, checkpoint_id=directory)
    set_optimizer_state_dict(resumed_model, resumed, saved)
    resumed_model.load_state_dict(model.state_dict())
    expected = train(model, optimizer, range(6, 12))
    assert torch.equal(train(resumed_model, resumed, range(6, 12)), expected), cls


def check_dtensor_error():
    sharded = distribute_tensor(torch.zeros(4), DeviceMesh("cpu", [0, 1]))
    with pytest.raises(TypeError, match="DTensor"):
        fastopt.torch.SGD([torch.nn.Parameter(sharded)])


if __name__ == "__main__":
    directory, rank = Path(sys.argv[1]), int(sys.argv[2])
    store = distributed.FileStore(str(directory / "store"), 2)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    torch.set_default_dtype(torch.float64)
    check_zero_redundancy()
    check_distributed_checkpoint(directory / "auto", fastopt.torch.NAdam, lr="auto", total_steps=50)
    check_distributed_checkpoint(directory / "bfloat16", fastopt.torch.Adam, state_dtype="bfloat16")
    check_distributed_checkpoint(directory / "soap", fastopt.torch.SOAP)
    check_distributed_checkpoint(directory / "schedule_free", fastopt.torch.ScheduleFreeAdamW)
    check_dtensor_error()
    distributed.destroy_process_group()
