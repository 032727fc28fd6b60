"""The process of test_vllm.py that has vLLM. Its arguments are a function's name, and that function's in JSON."""

import json
import sys
import traceback

import numpy as np
import torch


def serve(folder, prompts, result, options):
    """The tokens and all the log-probabilities of four steps, for a batch."""
    import vllm

    sizes = {"max_model_len": 256, "max_num_seqs": 4, "kv_cache_memory_bytes": 1 << 26, "gpu_memory_utilization": 0.05}
    llm = vllm.LLM(folder, skip_tokenizer_init=True, max_logprobs=-1, dtype="float16", **sizes, **options)
    sampling = vllm.SamplingParams(max_tokens=4, temperature=0, ignore_eos=True, logprobs=-1, detokenize=False)
    outputs = [each.outputs[0] for each in llm.generate([{"prompt_token_ids": ids} for ids in prompts], sampling)]
    steps = [[[step[token].logprob for token in sorted(step)] for step in each.logprobs] for each in outputs]
    np.savez(result, tokens=[each.token_ids for each in outputs], logprobs=steps)


def attend(layer, q, k, v, **_):
    q, k, v = (each.reshape(len(q), -1, layer.head_size).transpose(0, 1) for each in (q, k, v))
    y = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, is_causal=True, scale=layer.impl.scale, enable_gqa=True
    )
    return y.transpose(0, 1).flatten(1)


def route(router, hidden_states, router_logits, *_, **__):
    weights, ids = router_logits.float().softmax(-1).topk(router.top_k)
    return weights / weights.sum(-1, keepdim=True) if router.renormalize else weights, ids.int()


def silu_and_mul(out, x):
    gate, up = x.chunk(2, -1)
    out.copy_(torch.nn.functional.silu(gate) * up)


def on_the_cpu():
    """vLLM's wheel has only CUDA kernels, so PyTorch stands in for those that are not ours."""
    import vllm.platforms
    from vllm.platforms.cpu import CpuPlatform

    CpuPlatform.import_kernels = classmethod(lambda _: None)
    vllm.platforms._current_platform = CpuPlatform()
    from vllm.model_executor.layers import utils
    from vllm.model_executor.layers.attention import Attention
    from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter

    Attention.forward, FusedTopKRouter._compute_routing = attend, route
    torch.ops._C.silu_and_mul, torch.ops._C.gelu_tanh_and_mul = silu_and_mul, None  # the second is only looked up
    utils.dispatch_cpu_unquantized_gemm = lambda layer, **_: setattr(layer, "cpu_linear", torch.nn.functional.linear)


def shard(cases, tokens, rank, world, meeting):
    """One rank's part of each case. Rank 0 writes the logits and the number of packed layers, or the error."""
    on_the_cpu()
    from vllm import EngineArgs, distributed
    from vllm.config import set_current_vllm_config
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.model_loader import get_model

    for folder, options, result in cases:
        usual = {"skip_tokenizer_init": True, "enforce_eager": True, "dtype": "float32", "max_model_len": 256}
        usual |= {"tensor_parallel_size": world, "compilation_config": {"custom_ops": ["none"], "mode": 0}}
        try:
            config = EngineArgs(folder, **usual | options).create_engine_config()
            with set_current_vllm_config(config), torch.no_grad():
                distributed.init_distributed_environment(world, rank, f"file://{meeting}", rank, "gloo")
                distributed.destroy_model_parallel()  # the groups depend on the model
                distributed.initialize_model_parallel(world)
                model = get_model(vllm_config=config)
                with set_forward_context(None, config):
                    logits = model.compute_logits(model(torch.tensor(tokens), torch.arange(len(tokens))))
            found = {"logits": logits, "packed": sum(name.endswith("_packed") for name, _ in model.named_parameters())}
        except Exception:
            found = {"error": traceback.format_exc()}
        if rank == 0:
            np.savez(result, **found)


if __name__ == "__main__":
    globals()[sys.argv[1]](**json.loads(sys.argv[2]))
