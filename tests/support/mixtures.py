"""Small mixtures of experts: those of transformers, and the ways to write one by hand."""

import torch
import torch.nn.functional as F
from torch import nn

WORDS, WIDTH, HIDDEN, EXPERTS, TOP = 11, 8, 12, 5, 2
_SHARED = {"vocab_size": WORDS, "hidden_size": WIDTH, "intermediate_size": HIDDEN}
_SHARED |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": TOP}
_SHARED |= {"use_cache": False, "initializer_range": 0.3, "pad_token_id": None}
_BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
_CONFIGS = {
    "Mixtral": {"num_local_experts": EXPERTS, **_BALANCED},
    "Qwen3Moe": {"num_experts": EXPERTS, "moe_intermediate_size": HIDDEN, "head_dim": 4},
    "GptOss": {"num_local_experts": EXPERTS, "head_dim": 4, "sliding_window": 3, **_BALANCED},
    "DeepseekV3": {
        "n_routed_experts": 6,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 0,
        "moe_intermediate_size": HIDDEN,
        "q_lora_rank": 4,
        "kv_lora_rank": 4,
        "qk_rope_head_dim": 2,
        "qk_nope_head_dim": 2,
        "v_head_dim": 4,
    },
}
ARCHITECTURES = list(_CONFIGS)


def hub_model(name, layers=1, **changes):
    import transformers

    settings = {**_SHARED, **_CONFIGS[name], "num_hidden_layers": layers, **changes}
    config = getattr(transformers, f"{name}Config")(**settings)
    return getattr(transformers, f"{name}ForCausalLM")(config)


def hub_loss(model, tokens, labels):
    return model(input_ids=tokens, labels=labels).loss


class StackedExperts(nn.Module):
    """One tensor holds a matrix for each expert. `style` names the method that computes."""

    def __init__(self, style, count=EXPERTS):
        super().__init__()
        self.style, self.count = style, count
        self.up = nn.Parameter(torch.randn(count, WIDTH, HIDDEN) * 0.3)
        self.down = nn.Parameter(torch.randn(count, HIDDEN, WIDTH) * 0.3)
        self.bias = nn.Parameter(torch.randn(count, HIDDEN) * 0.3)

    def forward(self, x, chosen, weights):
        return getattr(self, self.style)(x, chosen, weights)

    def _grouped(self, rows, ids, counts, between=lambda hidden: hidden):
        ends = counts.cumsum(0).int()
        hidden = F.grouped_mm(rows, self.up, offs=ends) + self.bias[ids]
        return F.grouped_mm(between(F.gelu(hidden)), self.down, offs=ends)

    def _counts(self, ids):
        return torch.histc(ids.float(), self.count, 0, self.count)

    def index_add(self, x, chosen, weights):
        ids, order = chosen.flatten().sort()
        tokens = order // chosen.shape[1]
        y = self._grouped(x[tokens], ids, torch.bincount(ids, minlength=self.count))
        return torch.zeros_like(x).index_add_(0, tokens, y * weights.flatten()[order, None])

    def inverse(self, x, chosen, weights):
        ids = chosen.flatten()
        order = ids.argsort()
        counts = ids.new_zeros(self.count).scatter_add_(0, ids, torch.ones_like(ids))
        y = self._grouped(x.repeat_interleave(chosen.shape[1], 0)[order], ids[order], counts)
        return (y[order.argsort()].view(*chosen.shape, -1) * weights[..., None]).sum(1)

    def scatter(self, x, chosen, weights):
        """It weights the rows between the products, and adds them to something."""
        order = chosen.view(-1).argsort(stable=True)
        tokens = torch.arange(x.shape[0], device=x.device).repeat_interleave(chosen.shape[1])
        index, scale = tokens[order, None].expand(-1, WIDTH), weights.view(-1, 1)[order]
        ids = chosen.view(-1)[order]
        y = self._grouped(x.gather(0, index), ids, self._counts(chosen), scale.mul)
        return x.tanh().scatter_add(0, index, y)

    def unproved(self, x, chosen, weights):
        """The compiler cannot follow how it counts, and its rows read their neighbours."""
        ids, order = chosen.flatten().sort(stable=True)
        counts = torch.stack([(ids == e).sum() for e in range(self.count)])
        y = self._grouped(x[order // chosen.shape[1]], ids, counts, lambda h: h + h.roll(1, 0))
        back = torch.empty_like(y)
        back[order] = y
        return (back.view(*chosen.shape, -1) * weights[..., None]).sum(1)

    def dense(self, x, chosen, weights):
        gates = x.new_zeros(x.shape[0], self.count).scatter(1, chosen, weights)
        hidden = F.gelu(torch.einsum("tw,ewh->eth", x, self.up) + self.bias[:, None])
        return torch.einsum("etw,te->tw", torch.bmm(hidden, self.down), gates)

    def picked(self, x, chosen, weights):
        hidden = F.gelu(torch.einsum("tw,tkwh->tkh", x, self.up[chosen]) + self.bias[chosen])
        return torch.einsum("tkh,tkhw,tk->tw", hidden, self.down[chosen], weights)

    def loop(self, x, chosen, weights):
        def expert(e, rows):
            return F.gelu(rows @ self.up[e] + self.bias[e]) @ self.down[e]

        return _looped(expert, self.count, x, chosen, weights)


def _looped(expert, count, x, chosen, weights):
    y = torch.zeros_like(x)
    for e in range(count):
        tokens, slots = torch.where(chosen == e)
        y.index_add_(0, tokens, expert(e, x[tokens]) * weights[tokens, slots, None])
    return y


class Mixture(nn.Module):
    def __init__(self, style, count=EXPERTS, top=TOP):
        super().__init__()
        self.top, self.router = top, nn.Linear(WIDTH, count)
        if style == "modules":
            self.experts = nn.ModuleList(
                nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, WIDTH))
                for _ in range(count)
            )
        else:
            self.experts = StackedExperts(style, count)

    def forward(self, tokens):
        x = tokens.flatten(0, 1)
        weights, chosen = self.router(x).softmax(-1).topk(self.top)
        if isinstance(experts := self.experts, StackedExperts):
            y = experts(x, chosen, weights)
        else:
            y = _looped(lambda e, rows: experts[e](rows), len(experts), x, chosen, weights)
        return tokens + y.view_as(tokens)


class HandWritten(nn.Module):
    def __init__(self, style, layers=1, **sizes):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.layers = nn.ModuleList(Mixture(style, **sizes) for _ in range(layers))

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)
