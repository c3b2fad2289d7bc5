"""What `TopK` chooses, and what its indexer learns, against plain loops and fp64."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from moe_layers import Index, Indexer, SparseAttention, advance_indexers, layouts
from moe_layers.kernels.ops.attention import indexer_loss
from moe_layers.training.indexers import advance_indexers_if_updated, train_indexers_alone
from support import attention_oracle as oracle
from support.attention_oracle import expected_results, found_results, projections
from support.backends import on_every_backend
from support.oracle import assert_close, assert_same_bits

LENGTH = 290  # more than one run of tokens
POSITION = torch.arange(LENGTH)
MASKS = {
    "plain": {},
    "packed and padded": {
        "padding": torch.stack([POSITION < 21, (POSITION > 270) | (POSITION // 16 == 5)]),
        "documents": torch.stack([(POSITION >= 21).long() + (POSITION >= 150), POSITION * 0]),
    },
}
with_masks = pytest.mark.parametrize("masks", MASKS.values(), ids=MASKS)
both_ways = pytest.mark.parametrize("direction", ["unidirectional", "bidirectional"])


def top_k(scorer="mean_key", direction="unidirectional", **options):
    layout = layouts.TopK(block=16, num_blocks=5, scorer=scorer, attention=direction)
    return SparseAttention(layout, 4, 512, **options)


def random_index(batch=2, length=LENGTH, **options):
    tensors = (torch.randn(batch, heads, length, 6, requires_grad=True) for heads in (2, 1))
    return Index(*tensors, **options)


def named(masks):
    return {"key_padding_mask": masks.get("padding"), "document_ids": masks.get("documents")}


def cells_of(real, size):
    """The real tokens in each `size` places of a document."""
    return [cell[is_real] for cell, is_real in zip(*(x.split(size) for x in real), strict=True)]


def plain_choice(q, k, index, at, document, is_real, causal):
    """One query's blocks in one head. `q` is [heads in the group, dim]."""
    own, blocks = int(at - document[0]) // 16, cells_of((document, is_real), 16)
    others = [j for j, keys in enumerate(blocks) if len(keys) and (j < own if causal else j != own)]
    if index is None:
        means = torch.stack([k[blocks[j]].mean(0) for j in others] + [k[0]])[:-1]
        scores = (q @ means.T * q.shape[1] ** -0.5).softmax(1).sum(0)
    else:
        cells = cells_of((document, is_real), index.pool)
        each = [cells[j * 16 // index.pool :][: 16 // index.pool] for j in others]
        scores = [max(q[0] @ k[cell].mean(0) for cell in block if len(cell)) for block in each]
    forced = {0, own, max(own - 1, 0)}
    ranked = [j for _, j in sorted(zip(map(float, scores), others, strict=True), reverse=True)]
    return forced | set([j for j in ranked if j not in forced][: 5 - len(forced)])


@with_masks
@both_ways
@pytest.mark.parametrize("pool", [None, 1, 4])
def test_the_choice_follows_the_rule(masks, direction, pool):
    attention = top_k("indexer" if pool else "mean_key", direction)
    tensors, index = projections(2, 4, LENGTH, 8, key_heads=2)[0], pool and random_index(pool=pool)
    found = attention.choose_blocks(tensors["q"], tensors["k"], **named(masks), index=index)
    number = oracle.places(2, LENGTH, masks.get("documents"))[0]
    is_real = ~masks.get("padding", torch.zeros(2, LENGTH, dtype=torch.bool))
    q, k = (index[0], index[1].expand(-1, 2, -1, -1)) if pool else (tensors["q"], tensors["k"])
    q, k = q.detach().double().unflatten(1, (2, -1)), k.detach().double()
    for batch, head, at in itertools.product((0, 1), (0, 1), (0, 40, 149, 150, 255, 256, 289)):
        document = POSITION[number[batch] == number[batch, at]]
        expected = plain_choice(
            q[batch, head, :, at], k[batch, head], index, at, document, is_real[batch, document],
            attention.causal,
        )  # fmt: skip
        own = found[batch, head, at].tolist()
        assert sorted(own) == [-1] * (5 - len(expected)) + sorted(expected), (batch, head, at)


@on_every_backend
def test_it_attends_to_what_it_chose_and_never_to_the_future(backend, device):
    attention = top_k(backend=backend, softcap=5.0)
    tensors, grad = projections(1, 4, 100, 8, key_heads=1, width=4, device=device)
    blocks = attention.choose_blocks(tensors["q"], tensors["k"])
    found = found_results(attention, tensors, grad)
    assert_close(found, expected_results(attention, tensors, grad, blocks=blocks))
    for tensor in tensors.values():
        tensor[:, :, 89:] = 50 * torch.randn_like(tensor[:, :, 89:])
    assert torch.equal(attention(**tensors)[:, :, :89], found["out"][:, :, :89])


@pytest.mark.parametrize("pool", [None, 1, 8])
@pytest.mark.parametrize("tied", [False, True])
def test_decoding_equals_the_full_pass_and_the_future_changes_no_choice(pool, tied):
    attention = top_k("indexer" if pool else "mean_key").eval()
    (q, k, v), index = (
        projections(2, 4, LENGTH, 8, key_heads=2)[0].values(),
        random_index(pool=pool),
    )
    if tied:
        k, index = k * 0, index._replace(keys=index.keys * 0)

    def attend(first, end, noise=0):
        future = noise * (POSITION[:end, None] > 200)
        own = Index(index.queries[:, :, first:end], index.keys[:, :, :end] + future, pool)
        arguments = q[:, :, first:end], k[:, :, :end] + future, v[:, :, :end]
        return attention(*arguments, index=own).output if pool else attention(*arguments)

    full = attend(0, LENGTH)
    for first, end in ((0, 1), (95, 96), (96, 97), (200, 233), (289, 290)):
        torch.testing.assert_close(attend(first, end), full[:, :, first:end], atol=1e-6, rtol=1e-5)
    assert torch.equal(attend(0, LENGTH, 100)[:, :, :201], full[:, :, :201])


def plain_loss(attention, tensors, index, masks, blocks):
    """In fp64, with the whole matrices of scores."""
    q, k, pool = tensors["q"].double(), tensors["k"].double(), index.pool
    seen = dense = oracle.dense_mask(attention.causal, 2, LENGTH, LENGTH, **masks)
    chosen = oracle.chosen_mask(blocks, 16, LENGTH, masks.get("documents"))
    seen = (dense if index.dense else dense & chosen).expand(-1, 2, -1, -1)
    is_real = ~masks.get("padding", torch.zeros(2, LENGTH, dtype=torch.bool))

    def weights(mask):
        found = oracle.masked_weights(q, k, mask, softcap=attention.softcap)
        return found.unflatten(1, (2, 2)).mean(2) * is_real[:, None, :, None]

    number, position = oracle.places(2, LENGTH, masks.get("documents"))
    cell = (number * 1000 + position // pool).unique(return_inverse=True)[1]
    members = F.one_hot(cell).double()[:, None] * is_real[:, None, :, None]  # key, cell
    sizes = members.sum(2, keepdim=True)
    is_whole = (seen.double() @ members == sizes) & (sizes > 0)
    if attention.causal:  # a cell counts from its last place on, be that padding or not
        ends = ((POSITION + pool - 1 - position % pool)[:, None, :, None] * members).amax(2, True)
        is_whole &= ends <= POSITION[:, None]
    target = weights(seen) @ members * is_whole
    target = target / target.sum(-1, keepdim=True).clamp(min=1e-30)
    weight = 1
    if index.skip_forced:
        block = position // 16
        behind = block[:, None, :, None] - block[:, None, None, :]
        is_forced = (behind == 0) | (behind == 1) | (block[:, None, None, :] == 0)
        is_whole &= is_forced.double() @ members == 0
        weight = (target * is_whole).sum(-1, keepdim=True)
        target = target * is_whole / weight.clamp(min=1e-30)
    scores = index.queries.double() @ index.keys.double().mT @ (members / sizes.clamp(min=1))
    logs = (scores * 6**-0.5).masked_fill(~is_whole, -1e9).log_softmax(-1)
    loss = (F.kl_div(logs, target, reduction="none") * weight).sum() / (2 * is_real.sum())
    return loss, (weights(dense) * chosen).sum() / weights(dense).sum()


@with_masks
@both_ways
@pytest.mark.parametrize(
    ("pool", "dense", "skip"),
    [(1, True, False), (1, False, False), (4, True, True), (2, False, True), (16, False, False)],
)
def test_the_loss_its_gradients_and_the_recall(masks, direction, pool, dense, skip, monkeypatch):
    monkeypatch.setattr(indexer_loss, "RECALL_SAMPLES", 1000)
    attention = top_k("indexer", direction, softcap=3.0 if pool == 4 else None)
    tensors, index = (
        projections(2, 4, LENGTH, 8, key_heads=2)[0],
        random_index(pool=pool, dense=dense, skip_forced=skip),
    )
    blocks = attention.choose_blocks(tensors["q"], tensors["k"], **named(masks), index=index)
    loss, recall = plain_loss(attention, tensors, index, masks, blocks)
    inputs = {name: x.detach().requires_grad_() for name, x in tensors.items()}
    found = attention(**inputs, **named(masks), index=index)
    of_index = dict(zip("qk", index, strict=False))
    assert_close(*(oracle.results(x, of_index, x.new_tensor(3)) for x in (found.loss, loss)))
    assert found.recall.item() == pytest.approx(recall.item(), rel=1e-5)
    mask = oracle.dense_mask(attention.causal, 2, LENGTH, LENGTH, **masks)
    mask = mask if dense else mask & oracle.chosen_mask(blocks, 16, LENGTH, masks.get("documents"))
    grad = torch.randn_like(found.output)
    expected = oracle.masked_results(mask, tensors, grad, softcap=attention.softcap)
    assert_close(oracle.results(found.output, inputs, grad), expected)


class Block(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.project = torch.nn.Linear(24, 8 * 8)
        self.attention, self.indexer = top_k("indexer"), Indexer(24, 2, 8, **options)

    def forward(self, x):
        q, k, v = self.project(x).unflatten(2, (8, 8)).transpose(1, 2).split([4, 2, 2], 1)
        return self.attention(3 * q, 2 * k, v, index=self.indexer(x))


def gradients(module):
    found = {name: one.grad for name, one in module.named_parameters() if one.grad is not None}
    module.zero_grad()
    return found


@pytest.mark.parametrize("reentrant", [False, True])
def test_each_loss_trains_its_own_weights_and_recompute_changes_nothing(reentrant):
    block, x = Block(), torch.randn(2, 120, 24, requires_grad=True)
    block(x).loss.backward()
    assert x.grad is None
    of_indexer = gradients(block)
    assert len(of_indexer) == 4
    block(x).output.sum().backward()
    of_model = gradients(block)
    assert [*of_model] == ["project.weight", "project.bias"]
    out, loss, _ = checkpoint(lambda x: tuple(block(x)), x, use_reentrant=reentrant)
    (out.sum() + loss).backward()
    assert_same_bits(gradients(block), of_model | of_indexer)


def test_an_indexer_learns_to_find_the_weight_and_its_stage_survives_a_resume():
    topics = torch.randn(2, 13, 24).repeat_interleave(16, 1)  # one for each block
    block, x = Block(dense_steps=25), (topics + torch.randn_like(topics)) * 0.5**0.5
    first = block(x)
    started = copy.deepcopy(block)
    started.indexer.start_from(*started.project.weight[:48].split([32, 16]))
    assert started(x).loss < 0.8 * first.loss
    optimizer = torch.optim.Adam(block.parameters(), 0.05)
    for step in range(30):
        resumed = Block(dense_steps=25)
        resumed.load_state_dict(block.state_dict())
        assert resumed.indexer(x).dense == block.indexer.is_dense == (step < 25)
        optimizer.zero_grad()
        (last := block(x)).loss.backward()
        optimizer.step()
        advance_indexers(block)
    assert last.loss < 0.6 * first.loss
    assert last.recall > first.recall + 0.05
    assert block.eval()(x)[1:] == (None, None)


class Largest(TorchDispatchMode):
    most = 0

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        if op.namespace == "moe_layers":
            with self:
                keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
                return op.redispatch(keys, *arguments, **(options or {}))
        result = op(*arguments, **(options or {}))
        sizes = [one.numel() for one in tree_leaves(result) if torch.is_tensor(one)]
        self.most = max([self.most, *sizes])
        return result


@pytest.mark.parametrize("dense", [False, True])
def test_nothing_has_the_size_of_length_squared(dense):
    layout = layouts.TopK(block=16, num_blocks=4, scorer="indexer")
    attention = SparseAttention(layout, 2, 4096, backend="cpp" if dense else "torch")
    q, k, v = torch.randn(3, 1, 2, 4096, 4, requires_grad=True)
    with Largest() as largest:
        out, loss, _ = attention(q, k, v, index=random_index(1, 4096, dense=dense))
        (out.sum() + loss).backward()
    assert 4096 * 8 <= largest.most <= 4096**2 / 8


@on_every_backend
def test_equal_to_minimax_in_transformers(backend, device):
    from transformers.models.minimax_m3_vl import modeling_minimax_m3_vl as modeling

    config = modeling.MiniMaxM3VLTextConfig(
        hidden_size=32, num_attention_heads=4, num_key_value_heads=2, head_dim=8,
        num_hidden_layers=1, layer_types=["indexed_attention"], index_n_heads=2, index_head_dim=8,
        index_block_size=16, index_topk_blocks=3, index_local_blocks=1, attn_implementation="eager",
    )  # fmt: skip
    theirs, x = modeling.MiniMaxM3VLAttention(config, 0), torch.randn(1, 90, 32, requires_grad=True)
    for weight in theirs.parameters():
        torch.nn.init.normal_(weight, std=0.2)
    angles = (torch.arange(90.0)[:, None] * 0.3 ** torch.arange(2.0)).repeat(1, 2)[None]
    rotary, inputs = (angles.cos(), angles.sin()), {"x": x, "k": theirs.k_proj.weight}
    grad = torch.randn(1, 90, 32)
    expected = oracle.results(theirs(x, rotary, torch.arange(91)[None])[0], inputs, grad)

    def rotate(heads):
        return modeling.apply_rotary_pos_emb(heads, heads, *rotary)[0]

    def heads(projection, norm=None):
        found = projection(x).unflatten(2, (-1, 8)).transpose(1, 2)
        return (rotate(norm(found)) if norm else found).to(device)

    indexer, source = Indexer(32, 2, 8, eps=config.rms_norm_eps), theirs.indexer
    weights = {"q_weight": source.q_proj.weight, "k_weight": source.k_proj.weight}
    gains = {"q_gain": 1 + source.q_norm.weight, "k_gain": 1 + source.k_norm.weight}
    indexer.load_state_dict(weights | gains, strict=False)
    layout = layouts.TopK(
        block=16, num_blocks=3, num_local_blocks=1, num_global_blocks=0, scorer="indexer"
    )
    out = SparseAttention(layout, 4, 90, backend=backend)(
        heads(theirs.q_proj, theirs.q_norm), heads(theirs.k_proj, theirs.k_norm),
        heads(theirs.v_proj), index=Index(*(one.to(device) for one in indexer(x, rotate)[:2])),
    ).output  # fmt: skip
    found = oracle.results(theirs.o_proj(out.cpu().transpose(1, 2).flatten(2)), inputs, grad)
    assert_close(found, expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: top_k("indexer")(x, x, x), r"needs the argument index=indexer\(x\)"),
        (lambda x: top_k()(x, x, x, index=random_index()), r"use TopK\(scorer='indexer'\)"),
        (lambda x: top_k("indexer")(x, x, x, index=random_index(2, 5)), "key-value heads of all"),
        (
            lambda x: top_k("indexer")(x, x[:, :2], x[:, :2], index=random_index(2, 5, pool=3)),
            "pool",
        ),
        (lambda x: top_k()(x, x, x, bias=torch.ones(5)), "bias cannot be used with TopK"),
        (lambda x: layouts.TopK(num_blocks=2), r"num_local_blocks \+ num_global_blocks \(3\)"),
        (lambda x: layouts.TopK(different_layout_per_head=True), "different_layout_per_head"),
        (lambda x: Indexer(8, 2, 4).start_from(x[0, 0], x[0, 0]), "pass whole weights"),
    ],
)
def test_errors_say_what_to_change(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.ones(2, 4, 5, 8))


def test_a_hosts_optimizer_moves_the_indexers_alone_for_one_step():
    block, x = Block(), torch.randn(1, 40, 24)
    optimizer, moved = torch.optim.AdamW(block.parameters(), weight_decay=1), []
    for alone in (True, False):
        before, (out, loss, _) = copy.deepcopy(block.state_dict()), block(x)
        optimizer.zero_grad()
        (out.sum() * alone + loss).backward()  # the second step has weight decay alone
        if alone:
            train_indexers_alone(block)
        optimizer.step()
        changed = (key for key, now in block.state_dict().items() if not now.equal(before[key]))
        moved.append({key.partition(".")[0] for key in changed})
    assert moved == [{"indexer"}, {"indexer", "project"}]


def test_the_stage_follows_its_buffer_whoever_writes_to_it():
    indexer = Indexer(4, 1, 4, dense_steps=3)
    average = torch.optim.swa_utils.AveragedModel(indexer)
    indexer.state_dict()["step"].numpy()[:] = 10  # as a load in place, or a broadcast, would
    advance_indexers(indexer)
    average.update_parameters(indexer)
    assert [(one.steps_taken, one.is_dense) for one in (indexer, average.module)] == [
        (11, False)
    ] * 2


def test_a_step_that_no_optimizer_takes_is_not_counted():
    block = Block()
    optimizers = [torch.optim.SGD(part.parameters()) for part in (block.project, block.indexer)]
    for taken in (optimizers, [], optimizers):
        block(torch.randn(1, 4, 24))
        advance_indexers_if_updated(block)
        for optimizer in taken:
            optimizer.step()
    block(torch.randn(1, 4, 24))
    assert block.indexer.steps_taken == 2


def test_padding_may_hold_anything_in_the_loss_too():
    (q, k, v), index = projections(2, 4, 90, 8, key_heads=2)[0].values(), random_index(2, 90)
    padding = POSITION[:90].expand(2, -1) > 80
    for tensor in (q, k, v, *index[:2]):
        tensor.detach()[:, :, 81:] = torch.nan
    loss = top_k("indexer")(q, k, v, padding, index=index).loss
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(loss, index[:2]))


@pytest.mark.slow
def test_the_perplexity_benchmark_gives_transformers_own_where_nothing_is_left_out():
    import transformers

    from benchmarks.sparse_perplexity import experiment

    config = transformers.LlamaConfig(
        vocab_size=32, hidden_size=16, intermediate_size=16, num_hidden_layers=2,
        num_attention_heads=4, num_key_value_heads=2, initializer_range=0.5,
    )  # fmt: skip
    model, tokens = transformers.LlamaForCausalLM(config), torch.randint(32, (2, 64))
    expected = model(tokens, labels=tokens).loss.exp().item()
    found = dict(experiment(model, tokens, tokens, keys=64, block=16, steps=2))
    assert [*found.values()] == pytest.approx([expected] * 7, rel=1e-4)
