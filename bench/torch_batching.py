"""The offline work of generation.cpp, with transformers' continuous batching.

Its CUDA graphs and its fast steps need the package flash-attn, which has to be built from source.
So it is given the FlashAttention kernels inside PyTorch in that package's place. Those cannot
follow a table of pages, so each request has one page, which holds all its tokens.
"""

import importlib.machinery
import importlib.util
import random
import sys
import time

import torch
import torch.nn.functional as F
from reporting import report
from torch_inputs import Case, read_cases

PAGE_TOKENS = 2048
MOST_SECONDS = 300


def flash_attn_varlen_func(
    *operands: torch.Tensor | int,
    softmax_scale: float | None,
    causal: bool,
    lengths: torch.Tensor | None = None,
    **_: object,
) -> torch.Tensor:
    """It takes q, k and v, where the queries and the keys start, and the longest of each."""
    results: list[torch.Tensor] = torch.ops.aten._flash_attention_forward(
        *operands, 0.0, causal, False, scale=softmax_scale, seqused_k=lengths
    )
    return results[0]


def flash_attn_with_kvcache(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    cache_seqlens: torch.Tensor,
    block_table: torch.Tensor,
    softmax_scale: float | None = None,
    **_: object,
) -> torch.Tensor:
    """Padding has -1 for its page and its length. The last page is a spare one."""
    pages = block_table[:, 0]
    k_cache[pages, cache_seqlens], v_cache[pages, cache_seqlens] = k[:, 0], v[:, 0]
    return flash_attn_varlen_func(
        q[:, 0],
        k_cache.flatten(0, 1),
        v_cache.flatten(0, 1),
        torch.arange(len(q) + 1, dtype=torch.int32, device=q.device),
        F.pad(pages.clamp(min=0) * PAGE_TOKENS, (0, 1)),
        1,
        PAGE_TOKENS,
        softmax_scale=softmax_scale,
        causal=False,
        lengths=cache_seqlens + 1,
    )


def check_attention() -> None:
    with torch.device("cuda"):
        q, (k, v) = torch.randn(3, 1, 4, 64).half(), torch.randn(2, 3, 1, 2, 64).half()
        keys, values = torch.randn(2, 4, PAGE_TOKENS, 2, 64).half()
        pages, lengths = torch.tensor([[2, 0, -1], [700, 5, -1]], dtype=torch.int32)
    got = flash_attn_with_kvcache(q, k, v, keys, values, lengths, pages[:, None])
    for i in range(2):
        seen = [
            torch.cat([old[pages[i], : lengths[i]], new[i]])
            for old, new in ((keys, k), (values, v))
        ]
        heads = [x.transpose(0, 1) for x in (q[i], *seen)]
        wanted = F.scaled_dot_product_attention(heads[0], heads[1], heads[2], enable_gqa=True)
        torch.testing.assert_close(got[i], wanted[:, 0], atol=0.01, rtol=0)


def measure_offline(case: Case) -> None:
    import transformers

    config = transformers.AutoConfig.for_model(**case["config"])
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    package = importlib.util.module_from_spec(
        importlib.machinery.ModuleSpec("flash_attn_interface", None)
    )
    vars(package).update(
        flash_attn_func=None,
        flash_attn_varlen_func=flash_attn_varlen_func,
        flash_attn_with_kvcache=flash_attn_with_kvcache,
    )
    sys.modules[package.__name__] = package
    model.config._attn_implementation = "paged|flash_attention_3"
    greedy = transformers.GenerationConfig(do_sample=False, eos_token_id=-1, max_new_tokens=1024)
    requests = len(case["lengths"])
    options = transformers.ContinuousBatchingConfig(
        block_size=PAGE_TOKENS,
        num_blocks=requests + 8,
        max_blocks_per_request=1,
        max_requests_per_batch=requests,
        max_batch_tokens=8192,
        safety_margin=0,
    )
    with model.continuous_batching_context_manager(
        greedy, continuous_batching_config=options, warmup=False
    ) as manager:

        def answer_all() -> float:
            start, left = time.perf_counter(), {}
            for prompt, answer in case["lengths"]:
                ids = random.choices(range(1000), k=prompt)
                left[manager.add_request(ids, max_new_tokens=answer)] = answer
            while left:
                result = manager.get_result(timeout=0.1)
                if not manager.is_running() or time.perf_counter() > start + MOST_SECONDS:
                    raise RuntimeError(f"transformers has left {len(left)} requests unanswered")
                if result and len(result.generated_tokens) != left.pop(result.request_id):
                    raise RuntimeError(f"wrong result: an answer of transformers: {result.error}")
            return time.perf_counter() - start

        # The first round captures its graphs.
        report("offline", "transformers, first round", "s", [answer_all()])
        report("offline", "transformers", "s", [answer_all()])


def main() -> None:
    if not torch.cuda.is_available() or not importlib.util.find_spec("transformers"):
        return
    for case in read_cases():
        if case["case"] == "offline":
            with torch.no_grad():
                check_attention()
                measure_offline(case)


if __name__ == "__main__":
    main()
