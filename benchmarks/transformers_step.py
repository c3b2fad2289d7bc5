"""A whole training step of a small Qwen3-MoE in transformers. See docs/transformers.md.

The contenders take turns on one model, and must agree in loss and gradient norm.
"""

import argparse
import statistics
import time

import torch
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

import moe_transformers  # noqa: F401
from moe_recipes.bench import timing

# The experts' implementation, and the attention's.
CONTENDERS = [("grouped_mm", "sdpa"), ("moe_layers", "sdpa"), ("moe_layers", "moe_layers")]
MODEL = {
    "vocab_size": 2048, "hidden_size": 512, "num_hidden_layers": 2, "num_attention_heads": 8,
    "num_key_value_heads": 2, "head_dim": 64, "num_experts": 64, "num_experts_per_tok": 8,
    "moe_intermediate_size": 128, "norm_topk_prob": True, "output_router_logits": True,
    "use_cache": False,
}  # fmt: skip


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--batch", type=int, default=4, help="sequences of 512 tokens")
    args, device = parser.parse_args(), torch.device("cpu")
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(Qwen3MoeConfig(**MODEL))
    # At a rate of 0, the optimizer does all its work and every step routes alike.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0, fused=True)
    ids = torch.randint(MODEL["vocab_size"], (args.batch, 512))

    def step():
        loss = model(ids, labels=ids).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return [loss.detach(), norm]

    def turns():
        for experts, attention in CONTENDERS:
            model.set_experts_implementation(experts)
            model.set_attn_implementation(attention)
            yield experts, attention

    first, *others = [step() for _ in turns()]
    for other in others:
        torch.testing.assert_close(other, first, rtol=1e-4, atol=0)
    wall, cpu = ({contender: [] for contender in CONTENDERS} for _ in range(2))
    for _ in range(args.rounds):
        for contender in turns():
            start = time.process_time()
            wall[contender].append(timing.seconds(step, 1, device))
            cpu[contender].append(time.process_time() - start)

    print(f"{ids.numel()} tokens, fp32, {timing.hardware(device)}; medians of {args.rounds} steps")
    print("| experts | attention | seconds | speed-up | CPU seconds | speed-up | peak MiB |")
    print("|---|---|---|---|---|---|---|")
    for contender in turns():
        cells = [f"`{name}`" for name in contender]
        for times in (wall, cpu):
            own, base = (statistics.median(times[one]) for one in (contender, CONTENDERS[0]))
            cells += [f"{own:.2f}", f"{base / own:.2f}"]
        peak = timing.peak_mib(step, device)
        print(f"| {' | '.join(cells)} | {'unknown' if peak is None else round(peak)} |")


if __name__ == "__main__":
    main()
