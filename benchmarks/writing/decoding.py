"""Decoding alone, beside the limit that the machine sets, and beside llama.cpp."""

import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.measures import _one_device
from benchmarks.writing.task import Job
from tribes_jax.agents.banks import Bank, init_bank
from tribes_jax.agents.write.agent import WriteAgent, build_agent
from tribes_jax.agents.write.passes import blank_decode
from tribes_jax.agents.write.programs import Programs, SamplerParams
from tribes_jax.analysis.timing import layer_parameters, matmul_peak, timed
from tribes_jax.config.presets import load_config
from tribes_jax.hardware import usable_cores
from tribes_jax.rl.mesh import make_mesh
from tribes_models.base import find_base
from tribes_models.checkpoint import locate_tensors
from tribes_models.decoder import LanguageModel
from tribes_models.vocabulary import NO_TOKEN
from tribes_models.weights import checkpoint_specs

FILLED, STEPS = 288, 32  # about the middle of the one-turn task's replies
LLAMA_CPP_OPTIONS = ("-fa on", "-fa off", "-fa on -dev none")  # flash attention, and the last without BLAS


def time_decoding(
    agent: WriteAgent, model: LanguageModel, mesh: Any, bank: Bank, slots: int, filled: int
) -> dict[str, float]:
    """The best of three calls of the sampler's loop, each of `STEPS` steps after `filled` tokens."""
    programs, lora = Programs(agent, model, mesh, slots), agent.adapter(bank)
    weights, cache = SamplerParams(model, lora, programs.prefix(model, lora)), programs.empty()
    job, generator = blank_decode(programs.shards, slots), np.random.default_rng(0)
    job.rows.counts[:], job.rows.slots[:], job.rows.starts[:] = 1, np.arange(slots), filled
    job.room[:], job.temperature[:], job.uniforms[:] = STEPS, 1, generator.random(job.uniforms.shape)
    calls = []
    for _ in range(4):  # the first compiles
        (cache, (drawn, steps)), seconds = timed(programs.decode, weights, cache, job)
        calls.append(seconds)
    best, tokens = min(calls[1:]), int((drawn.tokens != NO_TOKEN).sum())
    return {"rate": tokens / best, "step_seconds": best / int(steps.max())}


def tribes_decoding(job: Job) -> dict[str, Any]:
    """The limit is the longer of reading the weights and the KV cache once, and the matmuls at their peak."""
    _one_device()
    config = load_config(
        None, {"env.name": "dataset", "agent.max_episode_tokens": 512, "lora.rank": job.rank}
    )
    base, mesh = find_base(job.base), make_mesh(config.mesh, jax.devices())
    shape, agent = base.shape, build_agent(base, [], config.agent, config.lora)
    bank = init_bank(jax.random.key(0), shape, config.lora, head=False)
    found = time_decoding(agent, base.load(job.dtype, mesh), mesh, bank, job.episodes, FILLED)
    parameters = layer_parameters(shape) + shape.vocabulary * shape.hidden
    per_head = 2 * len(shape.layer_types) * job.episodes * (FILLED + STEPS / 2) * shape.head_dim
    read = (parameters + per_head * shape.kv_heads) * jnp.dtype(job.dtype).itemsize
    flops = 2 * (parameters * job.episodes + per_head * shape.heads)
    bandwidth, peak = _bandwidth(), matmul_peak(job.dtype)
    limit = max(read / bandwidth, flops / peak)
    machine = {"bytes_per_s": bandwidth, "flops_per_s": peak, "limit_seconds": limit}
    return found | machine | {"share_of_limit": limit / found["step_seconds"]}


def llama_cpp_decoding(job: Job, program: str) -> dict[str, Any]:
    """`llama-batched-bench` has no adapter and does not sample. It gets the best of its options."""
    with tempfile.TemporaryDirectory() as folder:
        file, rates = Path(folder, "base.gguf"), {}
        _write_gguf(job, file)
        sizes = {
            "-npp": FILLED,
            "-ntg": STEPS,
            "-npl": job.episodes,
            "-c": 512 * job.episodes,
            "-t": usable_cores(),
        }
        flags = [str(part) for pair in sizes.items() for part in pair]
        for options in LLAMA_CPP_OPTIONS:
            command = [program, "-m", str(file), *flags, *options.split(), "--output-format", "jsonl"]
            lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
            rates[options] = json.loads(next(line for line in lines if line.startswith("{")))["speed_tg"]
    return rates | {"rate": max(rates.values())}


def _bandwidth() -> float:
    """Bytes per second, reading 1 GiB."""
    matrix, vector = jnp.ones((2**18, 2**10)), jnp.ones(2**10)
    readers = jax.jit(jnp.matmul), jax.jit(lambda x, _: x.sum(axis=1))
    return max(matrix.nbytes / timed(read, matrix, vector)[1] for read in readers for _ in range(4))


def _write_gguf(job: Job, file: Path) -> None:
    """A Llama's weights, for timing only: there is no tokenizer, and RoPE pairs other dimensions."""
    import gguf

    base = find_base(job.base)
    assert base.folder is not None
    shape, writer = base.shape, gguf.GGUFWriter(file, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(shape.vocabulary)
    writer.add_context_length(shape.context)
    writer.add_embedding_length(shape.hidden)
    writer.add_feed_forward_length(shape.mlp_width)
    writer.add_block_count(len(shape.layer_types))
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_layer_norm_rms_eps(shape.norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, len(shape.layer_types))
    for name, stored in locate_tensors(base.folder, shape, checkpoint_specs(shape)).items():
        tensor, kind = stored.read_finite().astype(np.float32), gguf.GGMLQuantizationType.F32
        if tensor.ndim == 2 and job.dtype == "bfloat16":
            kind = gguf.GGMLQuantizationType.BF16
        if own := names.get_name(f"model.{name}", try_suffixes=[".weight"]):  # a tied head is left out
            writer.add_tensor(own, gguf.quantize(tensor, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
