"""What would cost memory or time on a GPU, counted on the CPU."""

import copy
import pickle

import pytest
import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from tests.models.test_data2vec import build, loss_of

DROPOUT = "model={encoder_dropout: 0.1, attention_dropout: 0.1, post_mlp_drop: 0.1}"


class AttentionCalls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.biases, self.may_use_cudnn = [], []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is F.scaled_dot_product_attention:
            self.biases.append(kwargs["attn_mask"])
            self.may_use_cudnn.append(torch.backends.cuda.cudnn_sdp_enabled())
        return function(*args, **kwargs or {})


def kept_for_backward(model, inputs):
    """The loss, and the tensors that its graph holds."""
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        return loss_of(model, **inputs), kept


def storages(tensors):
    return {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}


@pytest.mark.parametrize("learned", [False, True])
def test_all_blocks_share_one_bias_in_bf16_that_no_kernel_needs_to_copy(corpus, learned):
    audio = f"model.modalities.audio={{prenet_depth: 1, learned_alibi_scale: {learned}}}"
    model, inputs = build(corpus, audio)
    with torch.autocast("cpu", torch.bfloat16), AttentionCalls() as calls:
        _, kept = kept_for_backward(model, inputs["audio"])
    teachers, students = calls.biases[:5], calls.biases[5:]
    assert len(students) == 5
    assert len(storages(teachers)) == len(storages(students)) == 1
    for bias in calls.biases:
        assert bias.dtype == torch.bfloat16
        assert [stride % 16 for stride in bias.stride()] == [0, 0, 0, 1]
    if not learned:  # For a learned one, the CPU has no fused kernel.
        assert len(storages(t for t in kept if t.shape == students[0].shape)) == 1


def test_attention_never_takes_cudnn_and_leaves_the_switch_as_it_was(corpus):
    model, inputs = build(corpus, "model.checkpoint_activations=true")
    with AttentionCalls() as calls:
        model(**inputs["audio"]).total.backward()
    assert set(calls.may_use_cudnn) == {False}
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("mode", ["audio", "image", "text"])
def test_checkpointing_keeps_far_less_and_gives_the_same_gradients(corpus, mode):
    sizes, gradients = [], []
    for switch in (False, True):
        model, inputs = build(corpus, DROPOUT, f"model.checkpoint_activations={switch}")
        loss, kept = kept_for_backward(model, inputs[mode])
        weights = storages(model.parameters())
        sizes.append(sum(size for place, size in storages(kept).items() if place not in weights))
        loss.total.backward()
        gradients.append({n: w.grad for n, w in model.named_parameters() if w.grad is not None})
    assert sizes[1] < 0.6 * sizes[0]
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("bf16", [False, True])
def test_every_modality_padding_batch_size_and_validation_share_a_few_graphs(corpus, bf16):
    keys = "model.modalities.audio.learned_alibi_scale=true", f"model.checkpoint_activations={bf16}"
    model, inputs = build(corpus, DROPOUT, *keys)
    eager, graphs = copy.deepcopy(model), []

    def counting(graph, _):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    for unit in model.compile_units():
        unit.compile(dynamic=True, backend=counting)
    batches = [
        {
            key: value[:rows] if key != "mode" else value
            for key, value in batch.items()
            if key != out
        }
        for batch in inputs.values()
        for rows in (1, 2, 4)
        for out in (None, "padding_mask")
    ]
    for training in (True, False):
        for batch in batches:
            with torch.autocast("cpu", torch.bfloat16, bf16), torch.set_grad_enabled(training):
                found, expected = (loss_of(own.train(training), **batch) for own in (model, eager))
            assert torch.equal(found.total, expected.total)
            if training:
                found.total.backward()
    # The student, the teacher and validation. On a CPU, autocast gives each two types of input.
    assert len(graphs) == (6 if bf16 else 3)
    assert pickle.loads(pickle.dumps(model)).state_dict().keys() == eager.state_dict().keys()
