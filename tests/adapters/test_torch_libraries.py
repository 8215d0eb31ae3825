"""Compares `fastopt.torch` with `torch.optim` inside third-party training libraries."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from torch_models import (
    Network,
    assert_weights_close,
    compute_loss,
    flatten_weights,
    make_two_groups,
    torch,
    train,
)

import fastopt

pytestmark = [pytest.mark.usefixtures("torch"), pytest.mark.long]


@pytest.mark.filterwarnings("ignore:type builtins.* slots:DeprecationWarning")  # from its imports
def test_hugging_face_trainer_matches_torch_and_resumes(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    transformers = pytest.importorskip("transformers")
    tokens = torch.randint(20, (16, 6), generator=torch.Generator().manual_seed(0))
    dataset = [{"input_ids": row, "labels": row} for row in tokens]

    def run(cls, scheduler, resume_from=None, **keywords):
        torch.manual_seed(0)
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
        config = transformers.LlamaConfig(vocab_size=20, num_hidden_layers=1, **sizes)
        model = transformers.LlamaForCausalLM(config)
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=8,
            save_steps=4,
            per_device_train_batch_size=4,
            lr_scheduler_type=scheduler,
            use_cpu=True,
            disable_tqdm=True,
            report_to="none",
        )
        optimizers = cls(model.parameters(), **keywords), None
        trainer = transformers.Trainer(
            model, arguments, train_dataset=dataset, optimizers=optimizers
        )
        trainer.train(resume_from_checkpoint=resume_from)
        return flatten_weights(model)

    torch.testing.assert_close(run(fastopt.torch.AdamW, "cosine"), run(torch.optim.AdamW, "cosine"))
    keywords = {"lr": "auto", "total_steps": 8}
    expected = run(fastopt.torch.NAdam, "constant", **keywords)
    resumed = run(fastopt.torch.NAdam, "constant", str(tmp_path / "checkpoint-4"), **keywords)
    assert torch.equal(resumed, expected)


def test_timm_scheduler_applies_lr_scale_once():
    timm_scheduler = pytest.importorskip("timm.scheduler")

    def run(cls):
        model = Network()
        optimizer = cls(make_two_groups(model, lr_scale=0.5), 0.01)
        scheduler = timm_scheduler.CosineLRScheduler(optimizer, 8, warmup_t=2, warmup_lr_init=1e-3)
        for step in range(6):
            train(model, optimizer, [step])
            scheduler.step(step + 1)
        return flatten_weights(model)

    assert_weights_close(run(fastopt.torch.AdamW), run(torch.optim.AdamW))


def test_sam_wrapper_matches_torch():
    library = pytest.importorskip("pytorch_optimizer")

    def run(cls):
        model = Network()
        optimizer = library.SAM(model.parameters(), cls, lr=0.01)
        for step in range(5):
            compute_loss(model, step).backward()
            optimizer.first_step(zero_grad=True)
            compute_loss(model, step).backward()
            optimizer.second_step(zero_grad=True)
            optimizer.load_state_dict(optimizer.state_dict())
        return flatten_weights(model)

    assert_weights_close(run(fastopt.torch.AdamW), run(torch.optim.AdamW))


def test_auto_lr_converges_inside_wrapper_that_edits_weights():
    library = pytest.importorskip("pytorch_optimizer")
    torch.manual_seed(0)
    model, x = torch.nn.Linear(8, 1), torch.randn(64, 8)
    optimizer = library.ScheduleFreeWrapper(fastopt.torch.Adam(model.parameters(), "auto"))
    optimizer.train()
    losses = []
    for _ in range(200):
        optimizer.zero_grad()
        loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 10


def test_zero_redundancy_and_distributed_checkpoints_on_two_ranks(tmp_path):
    command = [sys.executable, Path(__file__).with_name("torch_rank_checks.py"), tmp_path]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [
        subprocess.Popen([*command, str(rank)], env=environment, stderr=subprocess.PIPE, text=True)
        for rank in range(2)
    ]
    try:
        messages = [rank.communicate(timeout=240)[1] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0], "\n".join(messages)
