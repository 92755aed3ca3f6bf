"""The model, and one step of training it."""

import math
from dataclasses import replace

import pytest
import torch

from core import hardware, seeds
from core.errors import UserError
from core.model import GPT, GPTConfig, attend, rotate
from core.sampling import generate
from core.schedule import warmup_cosine, warmup_hold_decay
from core.trainer import Recipe, Trainer
from core.world import World
from tests.examples.nodes import on_every_device

CONFIG = GPTConfig(vocab_size=11, context=8, width=16, heads=2, layers=2, feed_forward=32)
ROWS = torch.randint(11, (4, 9), generator=torch.Generator().manual_seed(0))
BATCH = ROWS[:, :-1], ROWS[:, 1:]
MODERN = replace(CONFIG, arch="modern")
KINDS = {"gpt2": CONFIG, "softmax1": replace(CONFIG, softmax1=True), "modern": MODERN}

every_kind = pytest.mark.parametrize("config", KINDS.values(), ids=KINDS)


def plain_attention(q, k, v, extra_in_denominator):
    weights = (q @ k.mT / math.sqrt(q.size(-1))).exp().tril()
    return weights / (extra_in_denominator + weights.sum(-1, keepdim=True)) @ v


@pytest.mark.parametrize("softmax1", [False, True])
@pytest.mark.parametrize("length", [1, 7])
def test_attention_matches_its_plain_formula_with_gradients(softmax1, length):
    *inputs, upstream = torch.randn(4, 2, 3, length, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    inputs = [tensor.requires_grad_() for tensor in inputs]
    fused, plain = attend(*inputs, softmax1=softmax1), plain_attention(*inputs, int(softmax1))

    torch.testing.assert_close(fused, plain)
    torch.testing.assert_close(*(torch.autograd.grad(output, inputs, upstream) for output in (fused, plain)))


@pytest.mark.gpu
@pytest.mark.parametrize("softmax1", [False, True])
@pytest.mark.parametrize("head_width", [60, 64, 128])  # those of the full-size presets
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_the_gpus_fused_kernels_match_the_plain_formula(softmax1, head_width, dtype):
    *inputs, upstream = torch.randn(4, 2, 3, 256, head_width, generator=torch.Generator().manual_seed(0)).to(dtype)

    def output_and_gradients(attention, *place):
        placed = [tensor.to(*place).requires_grad_() for tensor in inputs]
        output = attention(*placed)
        return torch.stack([output, *torch.autograd.grad(output, placed, upstream.to(*place))]).cpu().double()

    fused = output_and_gradients(lambda *qkv: attend(*qkv, softmax1=softmax1), "cuda")
    plain = output_and_gradients(lambda *qkv: plain_attention(*qkv, int(softmax1)), torch.float64)
    errors = (fused - plain).flatten(1).norm(dim=1) / plain.flatten(1).norm(dim=1)
    assert errors.max() < max(torch.finfo(dtype).eps, 1e-5)  # the other arm's formula is off by 0.1


@every_kind
def test_a_token_sees_itself_and_nothing_later(config):
    model, changed = GPT(config), BATCH[0].clone()
    changed[:, 5] = (changed[:, 5] + 1) % 11
    differs = (model.features(BATCH[0]) != model.features(changed)).any(dim=(0, 2))
    assert differs.tolist() == [False] * 5 + [True] * 3


def test_initial_weights_have_gpt2s_scales():
    model = GPT(replace(CONFIG, width=128, layers=8))
    assert model.blocks[0].attention.qkv.weight.std().item() == pytest.approx(0.02, rel=0.05)
    assert model.blocks[0].attention.out.weight.std().item() == pytest.approx(0.02 / 4, rel=0.05)


def test_sampling_never_draws_a_padding_id():
    model = GPT(CONFIG)
    assert model.tokens.num_embeddings == 64
    assert set(generate(model, [0], 200, temperature=1.0, top_k=200, seed=0)) == set(range(11))


def test_top_k_of_one_is_greedy():
    model = GPT(CONFIG)
    likeliest = model.logits(model.features(torch.tensor([[3, 4]])))[0, -1].argmax().item()
    assert generate(model, [3, 4], 1, temperature=100.0, top_k=1, seed=0) == [likeliest]


@on_every_device
@every_kind
@pytest.mark.parametrize("prompt", [[3], [3, 4, 5], [1] * 9], ids=len)
def test_the_cache_changes_no_token_and_computes_each_once(device, config, prompt):
    model, expected, lengths = GPT(config).to(device), list(prompt), []
    for parameter in model.parameters():
        parameter.data *= 20 if parameter.dim() == 2 else 1  # so that the draws depend on the context
    generator = seeds.generator(0, "sample")
    for _ in range(20):
        logits = model.logits(model.features(torch.tensor([expected[-8:]], device=device)))[0, -1].cpu()
        best, candidates = logits.topk(11)
        expected.append(candidates[torch.multinomial(best.softmax(0), 1, generator=generator)].item())

    model.tokens.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].size(1)))
    assert prompt + generate(model, prompt, 20, temperature=1.0, seed=0) == expected
    assert lengths == ([min(len(prompt), 8)] + [1] * (8 - len(prompt)) + [8] * 20)[:20]


def test_rotary_positions_are_multiplications_by_complex_numbers():
    x = torch.randn(2, 5, 8, generator=torch.Generator().manual_seed(0))
    angles = torch.arange(3, 8)[:, None] * torch.tensor([1, 0.1, 0.01, 0.001])
    turned = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angles)
    torch.testing.assert_close(rotate(x, start=3), torch.cat([turned.real, turned.imag], -1))


def test_modern_attention_ignores_the_size_of_queries_and_keys():
    attention, x = GPT(MODERN).blocks[0].attention, torch.randn(2, 8, 16, generator=torch.Generator().manual_seed(0))
    before = attention(x)
    attention.qkv.weight.data[:32] *= 1000
    torch.testing.assert_close(attention(x), before)


@every_kind
def test_a_model_from_the_meta_device_gets_the_same_weights(config):
    with torch.device("meta"):
        blank = GPT(config, seed=3)
    made = Trainer(World(), blank, Recipe()).model
    torch.testing.assert_close(made.state_dict(), GPT(config, seed=3).state_dict(), rtol=0, atol=0)


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs torch 2.9")
@on_every_device
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_muon_orthogonalises_the_blocks_matrices_and_adamw_has_the_rest(device, dtype):
    trainer = Trainer(World(device=torch.device(device)), GPT(CONFIG), Recipe(optimizer="muon", dtype=dtype))
    before = trainer.model.blocks[0].feed_forward.up.weight.clone()
    trainer.step(tuple(rows.to(device) for rows in BATCH), lr=0.01)

    for name, parameter in trainer.model.named_parameters():
        hidden = name.startswith("blocks") and "norm" not in name
        assert ("momentum_buffer" if hidden else "exp_avg") in trainer.optimizer.state[parameter]
    change = (trainer.model.blocks[0].feed_forward.up.weight - before) / (0.01 * 0.2 * math.sqrt(32))
    assert torch.linalg.svdvals(change)[:12].tolist() == pytest.approx([1] * 12, abs=0.35)


def test_muon_on_an_older_torch_is_a_clear_error(monkeypatch):
    monkeypatch.delattr(torch.optim, "Muon", raising=False)
    with pytest.raises(UserError, match=r"--optimizer muon needs torch 2\.9"):
        Recipe(optimizer="muon")


def test_micro_batches_add_up_to_the_whole_batch():
    whole, parts = (Trainer(World(), GPT(CONFIG), Recipe(micro_batches=n)).step(BATCH, 1e-3) for n in (1, 4))
    assert (parts.loss, parts.grad_norm) == pytest.approx((whole.loss, whole.grad_norm), rel=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("grad_clip", [0.0, 0.01])
def test_the_optimiser_gets_unscaled_and_clipped_gradients(dtype, grad_clip):
    trainer = Trainer(World(), GPT(CONFIG), Recipe(dtype=dtype, grad_clip=grad_clip))
    norm = trainer.step(BATCH, 1e-3).grad_norm
    assert norm == pytest.approx(Trainer(World(), GPT(CONFIG), Recipe()).step(BATCH, 1e-3).grad_norm, rel=0.05)

    first_moments = torch.cat([state["exp_avg"].flatten() for state in trainer.optimizer.state.values()])
    assert first_moments.norm().item() == pytest.approx(0.1 * (grad_clip or norm), rel=1e-3)  # 1 - beta1 of them


def test_the_schedule_starts_above_zero_peaks_and_ends_on_the_floor():
    rates = [warmup_cosine(step, peak=1.0, floor=0.1, warmup=4, total=14) for step in (1, 4, 9, 14)]
    assert rates == pytest.approx([0.25, 1.0, 0.55, 0.1])
    rates = [warmup_hold_decay(step, peak=1.0, floor=0.4, warmup=2, total=10) for step in (1, 2, 5, 6, 10)]
    assert rates == pytest.approx([0.5, 1.0, 1.0, 0.9, 0.5])


@pytest.mark.parametrize("config", [CONFIG, MODERN], ids=["gpt2", "modern"])
def test_flops_per_token_agree_with_torchs_own_count(config):
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    model = GPT(replace(config, vocab_size=64, width=64))
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(*BATCH).backward()
    assert hardware.flops_per_token(model, 8) == pytest.approx(counter.get_total_flops() / 32, rel=0.01)
