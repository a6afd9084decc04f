import json

import numpy as np
import pytest
import torch
import transformers

import taskdata
from taskdata_hf.trainer import Trainer

ROWS = [np.arange(3 + n % 4) + n + 1 for n in range(13)]
TEXTS = [{"input_ids": row, "labels": row} for row in ROWS]


class Watch(transformers.TrainerCallback):
    def __init__(self):
        self.epochs = []

    def on_epoch_end(self, args, state, control, **others):
        self.epochs.append((state.epoch, state.global_step))


def loader(dataset=TEXTS, **keys):
    """Epochs of 11, 10 and 11 batches: 6, 5 and 6 updates, with fillers."""
    return taskdata.build_loader(
        dataset, **{"batch_size": 2, "update_freq": 2, "ratio": 1.5, **keys}
    )


def language_model(dropout=0.1):
    torch.manual_seed(0)
    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    sizes = {"vocab_size": 20, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, **rates, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"  # Or transformers counts each row's first token as a label.
    return model


def trainer(folder, batches=None, model=None, cls=Trainer, **keys):
    usual = {"gradient_accumulation_steps": 2, "save_steps": 1, "learning_rate": 0.01}
    arguments = transformers.TrainingArguments(
        str(folder), use_cpu=True, disable_tqdm=True, **{**usual, **keys}
    )
    batches = loader() if batches is None else batches
    return cls(model or language_model(), arguments, train_dataset=batches)


def one_step(folder, batches, model, cls=Trainer):
    """With plain SGD at a rate of 1, so that the change is the gradient."""
    keys = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "max_steps": 1}
    trainer(folder, batches, model, cls, gradient_accumulation_steps=4, **keys).train()
    return list(model.parameters())


def stepped(model, loss):
    loss.backward()
    return [weight - weight.grad for weight in model.parameters()]


@pytest.mark.slow
@pytest.mark.parametrize("length", [{"max_steps": 17}, {"num_train_epochs": 3}])
def test_a_resume_mid_epoch_or_at_its_end_reaches_the_same_weights(tmp_path, bits, length):
    whole = trainer(tmp_path / "whole", **length)
    whole.add_callback(watch := Watch())
    whole.train()
    assert watch.epochs == [(1, 6), (2, 11), (3, 17)]
    for update in (2, 6, 9, 16, 17):
        resumed = trainer(tmp_path / str(update), **length, ignore_data_skip=update == 9)
        resumed.train(str(tmp_path / f"whole/checkpoint-{update}"))
        assert (resumed.state.global_step, resumed.state.epoch) == (17, 3)
        assert bits(resumed.model.state_dict()) == bits(whole.model.state_dict())


def test_a_resume_with_other_accumulation_ends_its_epochs_with_each_sample_once(tmp_path):
    seen = []

    class Noting(Trainer):
        def model_inputs(self, batch):
            seen.extend([] if batch["filler"] else batch["id"].tolist())
            return super().model_inputs(batch)

    trainer(tmp_path, loader(ratio=1), cls=Noting, max_steps=1).train()
    keys = {"gradient_accumulation_steps": 3, "num_train_epochs": 2}
    trainer(tmp_path, loader(ratio=1, update_freq=3), cls=Noting, **keys).train(True)
    assert sorted(seen[:13]) == sorted(seen[13:]) == list(range(13))


def test_empty_and_partial_epochs_count(tmp_path):
    batches = loader(ratio=0.4, batch_size=13)  # Epochs of 1, 0, 1, 0, 0 and 1 updates.
    assert trainer(tmp_path, batches, num_train_epochs=6).train().global_step == 3
    assert trainer(tmp_path, num_train_epochs=1.5).train().global_step == 6 + 3


def test_a_second_call_trains_from_the_start_of_the_data(tmp_path):
    own = trainer(tmp_path, batches := loader(), max_steps=2)
    own.train()
    state = batches.state_dict()
    own.train()
    assert batches.state_dict() == state


def test_neither_fillers_nor_padding_count_among_the_tokens(tmp_path):
    model = language_model(dropout=0)
    rows = [torch.tensor(row[None]) for row in ROWS[:5]]
    total = sum(model(row, labels=row).loss * (row.shape[1] - 1) for row in rows)
    expected = stepped(model, total / sum(row.shape[1] - 1 for row in rows))
    batches = loader(TEXTS[:5], ratio=1, update_freq=4)  # 2, 2, 1 and a filler.
    torch.testing.assert_close(one_step(tmp_path, batches, language_model(dropout=0)), expected)


def test_a_subclasses_mean_loss_is_weighted_by_its_samples(tmp_path):
    class Own(Trainer):
        def compute_loss(self, model, inputs, **others):
            return torch.nn.functional.cross_entropy(model(inputs["input"]), inputs["labels"])

    def linear():
        torch.manual_seed(0)
        model = torch.nn.Linear(3, 2)
        model.main_input_name = "input"
        return model

    x, y = torch.linspace(-1, 1, 15).reshape(5, 3), torch.arange(5) % 2
    model = linear()
    expected = stepped(model, torch.nn.functional.cross_entropy(model(x), y))
    batches = loader(torch.utils.data.TensorDataset(x, y), ratio=1, update_freq=4)
    torch.testing.assert_close(one_step(tmp_path, batches, linear(), Own), expected)


def test_a_padded_batch_gets_an_attention_mask(tmp_path):
    batch = next(iter(loader(sampler="sequential")))
    inputs = trainer(tmp_path).model_inputs(batch)
    assert {key: value.tolist() for key, value in inputs.items()} == {
        "input_ids": [[1, 2, 3, 0], [2, 3, 4, 5]],
        "labels": [[1, 2, 3, -100], [2, 3, 4, 5]],
        "attention_mask": [[1, 1, 1, 0], [1, 1, 1, 1]],
    }


def test_another_trainers_checkpoint_resumes_only_once_the_caller_has_placed_the_data(tmp_path):
    trainer(tmp_path, whole := loader(), max_steps=3).train()
    saved = json.loads((path := tmp_path / "checkpoint-2/trainer_state.json").read_text())
    del saved["stateful_callbacks"]["taskdata"]
    path.write_text(json.dumps(saved))
    with pytest.raises(taskdata.ConfigError, match=r"seek\(2\), and set ignore_data_skip=True"):
        trainer(tmp_path, max_steps=3).train(str(path.parent))
    (batches := loader()).seek(2)
    trainer(tmp_path, batches, max_steps=3, ignore_data_skip=True).train(str(path.parent))
    assert batches.state_dict() == whole.state_dict()


def test_an_ordinary_dataset_is_evaluated_and_an_iterator_is_refused(tmp_path):
    own = trainer(tmp_path)
    rows = torch.tensor(np.array(ROWS[::4]))
    expected = own.model.eval()(rows, labels=rows).loss.item()
    assert own.evaluate(TEXTS[::4])["eval_loss"] == pytest.approx(expected)
    with pytest.raises(taskdata.ConfigError, match="Pass the dataset itself"):
        own.evaluate(loader(evaluation=True))


def test_what_would_break_a_guarantee_is_refused(tmp_path):
    with pytest.raises(taskdata.ConfigError, match=r"update_freq is 3\. Make them equal"):
        trainer(tmp_path, loader(update_freq=[2, 3]), max_steps=8).train()
    with pytest.raises(taskdata.ConfigError, match="train_dataset is a list"):
        trainer(tmp_path, TEXTS)
    with pytest.raises(taskdata.DataError, match="Resume from another checkpoint"):
        trainer(tmp_path).train(str(tmp_path / "absent"))
